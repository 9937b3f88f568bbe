"""Trains a language model on text: `python -m nanotrain.pretrain --help`. The work is in jobs/pretrain.py."""

import sys

from nanotrain import cli, settings

if __name__ == "__main__":
    sys.exit(cli.main(settings.Pretrain))
