"""Runs the commands in this process, on tiny inputs."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file
from shared_data import ROOT

from nanotrain import cli
from nanotrain.run import plot

# Drawing takes longer than all the rest of a tiny run. The fixture `plots` brings it back.
DRAW, plot.draw = plot.draw, lambda folder: (folder / "loss.png").touch()
SAMPLES = ROOT / "data"
TINY_SHAPE = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
}
_WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "hill", "quickly", "red", "old", "and", "saw"]


def status_of(command, *arguments):
    return cli.run(command, [str(argument) for argument in arguments])


def run(command, *arguments):
    assert status_of(command, *arguments) == 0


def refused(capsys, command, *arguments):
    """The one message with which the command exits."""
    capsys.readouterr()
    assert status_of(command, *arguments) == 2
    printed = capsys.readouterr().err
    assert printed.count("error: ") == 1 and "Traceback" not in printed
    return printed.partition("error: ")[2]


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(_WORDS, k=draw.randint(3, 12))).capitalize() + "." for _ in range(count)]


def write_text(path, count=400, seed=0):
    path.write_text("\n".join(sentences(count, seed)))
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_examples(path, count=24):
    pairs = zip(sentences(count, 1), sentences(count, 2), strict=True)
    return write_rows(path, [{"instruction": prompt, "response": response} for prompt, response in pairs])


def write_shape(path, **changes):
    path.write_text(json.dumps(TINY_SHAPE | changes))
    return path


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def summary(out):
    return json.loads((out / "summary.json").read_text())


def weights(folder):
    (path,) = (path for path in folder.glob("*.safetensors") if path.name != "optimizer.safetensors")
    return load_file(path)


def assert_close_metrics(out, expected, rel):
    for line, wanted in zip(metrics(out), metrics(expected), strict=True):
        for key in wanted.keys() - {"tokens_per_s"}:
            assert line[key] == (wanted[key] and pytest.approx(wanted[key], rel=rel)), (key, line["step"])


def assert_same_run(out, expected):
    torch.testing.assert_close(weights(out / "final"), weights(expected / "final"), atol=0, rtol=0)
    lines = [[line | {"tokens_per_s": 0} for line in metrics(folder)] for folder in (out, expected)]
    assert lines[0] == lines[1]
