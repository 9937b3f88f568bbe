"""Continues or answers a prompt: `python -m nanotrain.generate --help`. The work is in jobs/generate.py."""

import sys

from nanotrain import cli, settings

if __name__ == "__main__":
    sys.exit(cli.main(settings.Generate))
