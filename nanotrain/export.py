"""Writes a plain model folder: `python -m nanotrain.export --help`. The work is in jobs/export.py."""

import sys

from nanotrain import cli, settings

if __name__ == "__main__":
    sys.exit(cli.main(settings.Export))
