"""Writes a tokenizer and token files: `python -m nanotrain.prepare --help`. The work is in jobs/prepare.py."""

from nanotrain import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("prepare"))
