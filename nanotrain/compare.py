"""Compares runs: `python -m nanotrain.compare --help`. The work is in jobs/compare.py."""

from nanotrain import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("compare"))
