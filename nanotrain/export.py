"""Writes a plain model folder: `python -m nanotrain.export --help`. The work is in jobs/export.py."""

from nanotrain import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("export"))
