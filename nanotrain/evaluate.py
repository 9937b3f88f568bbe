"""Scores a model on data: `python -m nanotrain.evaluate --help`. The work is in jobs/evaluate.py."""

from nanotrain import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("evaluate"))
