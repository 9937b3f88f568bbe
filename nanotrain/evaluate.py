"""Scores a model on data: `python -m nanotrain.evaluate --help`. The work is in jobs/evaluate.py."""

import sys

from nanotrain import cli, settings

if __name__ == "__main__":
    sys.exit(cli.main(settings.Evaluate))
