"""Writes a tokenizer and token files: `python -m nanotrain.prepare --help`. The work is in jobs/prepare.py."""

import sys

from nanotrain import cli, settings

if __name__ == "__main__":
    sys.exit(cli.main(settings.Prepare))
