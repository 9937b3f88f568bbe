"""Trains a language model on text: `python -m nanotrain.pretrain --help`. The work is in jobs/pretrain.py."""

from nanotrain import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("pretrain"))
