"""Fine-tunes a model on examples: `python -m nanotrain.finetune --help`. The work is in jobs/finetune.py."""

import sys

from nanotrain import cli, settings

if __name__ == "__main__":
    sys.exit(cli.main(settings.Finetune))
