"""Serves a model: `python -m nanotrain.serve --help`. The work is in jobs/serve.py."""

from nanotrain import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("serve"))
