"""Continues or answers a prompt: `python -m nanotrain.generate --help`. The work is in jobs/generate.py."""

from nanotrain import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("generate"))
