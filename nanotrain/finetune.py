"""Fine-tunes a model on examples: `python -m nanotrain.finetune --help`. The work is in jobs/finetune.py."""

from nanotrain import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("finetune"))
