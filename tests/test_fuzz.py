"""Seeded mutations of everything that we parse. Each input is accepted or refused with a message, and quickly.

NANOTRAIN_TEST_FUZZ_SECONDS keeps each target going for that long.
"""

import contextlib
import copy
import faulthandler
import itertools
import json
import os
import random
import shutil
import struct
import sys
import time
import zlib

import pytest
from commands import SAMPLES, run, status_of

from nanotrain.common import UserError
from nanotrain.common.files import sha256, with_checksum
from nanotrain.config import recipes, settings
from nanotrain.config.resolve import resolve
from nanotrain.data.chat.fields import Columns
from nanotrain.data.corpus.token_file import LLMC_MAGICS, TokenFile
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import find_sources
from nanotrain.formats.hf.shape import recipe_shape

SECONDS = float(os.environ.get("NANOTRAIN_TEST_FUZZ_SECONDS", 0))
VALUES = [None, True, 0, 1, -1, 3, 2**31, 2**64, 10**400, 0.5, 1e308, float("nan"), float("inf")]
VALUES += ["", "a", "../a", "\0", "\ud800", "a" * 5000, [], [[]], [0], ["a"], {}, {"a": 1}]
SNIPPETS = [b"\0", b"\xff" * 8, b"9" * 30, b"e999", b"[" * 2000, *(bytes([byte]) for byte in b"\"'\\\n\r,;:=.-{}[]")]


@pytest.fixture
def draws(request, capsys):
    def seeded(count):
        end = time.monotonic() + SECONDS
        for seed in itertools.takewhile(lambda n: n < count or time.monotonic() < end, itertools.count()):
            capsys.readouterr()
            print("seed", seed)
            faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)  # a hang ends the test run
            yield random.Random(f"{request.node.name}/{seed}")

    yield seeded
    faulthandler.cancel_dump_traceback_later()


def changed_bytes(draw, content, reach=None):
    content = bytearray(content)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(min(len(content), reach or len(content)) + 1)
        new = draw.choice([b"", draw.randbytes(1), draw.choice(SNIPPETS), content[draw.randrange(at + 1) :][:20]])
        content[at : at + draw.choice([0, 1, len(new), len(new), draw.randrange(40)])] = new
    return bytes(content)


def changed_json(draw, value):
    value = parent = copy.deepcopy(value)
    while True:
        key = draw.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and draw.random() < 0.85):
            break
        parent = parent[key]
    kind = draw.random()
    if kind < 0.1:
        del parent[key]
    elif kind < 0.2 and isinstance(parent, dict):
        parent[str(draw.choice(VALUES))] = parent[key]
    else:
        parent[key] = draw.choice(VALUES)
    return value


def damage(draw, path):
    content = path.read_bytes()
    if path.suffix == ".json" and draw.random() < 0.9:
        path.write_text(json.dumps(changed_json(draw, json.loads(content))))
    elif path.suffix == ".safetensors" and draw.random() < 0.7:
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(changed_json(draw, json.loads(content[8:end]))).encode()
        path.write_bytes(struct.pack("<Q", len(header)) + header + content[end:])
    else:
        path.write_bytes(changed_bytes(draw, content, 2000))


def test_token_file_headers(tmp_path, pretraining, draws):
    run("prepare", *pretraining[:4], "--out", tmp_path / "data")
    (path,) = (tmp_path / "data").glob("*.tokens")
    ours, opened = path.read_bytes(), 0
    llmc = (next(iter(LLMC_MAGICS)) + struct.pack("<ii", 1, (len(ours) - 256) // 2)).ljust(1024, b"\0") + ours[256:]
    for draw in draws(300):
        content = bytearray(changed_bytes(draw, ours, 130) if draw.random() < 0.8 else changed_bytes(draw, llmc, 16))
        if draw.random() < 0.7:
            content[120:124] = struct.pack("<I", zlib.crc32(content[:120]))  # gets past the checksum
        (target := draw.choice([path, tmp_path / "a.bin"])).write_bytes(content)
        with contextlib.suppress(UserError):
            file = TokenFile(target)
            assert file.read(0, file.count, 300).max() < 300
            opened += 1
            assert status_of("pretrain", "--data", path, *pretraining[2:], "--dry-run") in (0, 2)
    assert opened


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_checkpoints_and_run_folders(tmp_path, pretraining, finetuning, draws, command):
    arguments = [*(pretraining if command == "pretrain" else finetuning), "--stop-after-minutes", 1e-9]
    run(command, *arguments, "--out", tmp_path / "whole")
    out, statuses = tmp_path / "out", set()
    for draw in draws(60):
        shutil.rmtree(out, ignore_errors=True)
        step = shutil.copytree(tmp_path / "whole", out) / "checkpoints/step-1"
        others = [*sorted(step.glob("*.safetensors")), *sorted(out.glob("data/prepared.json"))]
        damage(draw, path := draw.choice([out / "run.json", step / "state.json"] * 2 + others))
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):  # gets past the checksums
            record = json.loads((step / "state.json").read_text())
            if path.suffix == ".safetensors":
                record["files"][path.name] = sha256(path)
            (step / "state.json").write_text(json.dumps(with_checksum(record)))
        statuses.add(status_of(command, *arguments, "--out", out))
    assert statuses == {0, 2}


def test_model_and_adapter_folders(tmp_path, base_model, finetuning, draws):
    work, statuses = tmp_path / "work", set()
    run("finetune", *finetuning, "--model", shutil.copytree(base_model, work / "base"), "--out", tmp_path / "run")
    shutil.copytree(tmp_path / "run/final", work / "adapter")
    whole = {path: path.read_bytes() for path in sorted(work.glob("*/*"))}
    for draw in draws(150):
        damage(draw, path := draw.choice(list(whole)))
        statuses.add(status_of("generate", "--model", path.parent, "--prompt", "a", "--max-new-tokens", 2))
        path.write_bytes(whole[path])
    assert statuses == {0, 2}


def test_recipes(tmp_path, draws):
    path, accepted = tmp_path / "recipe.toml", 0
    texts = [(recipes.FOLDER / f"{name}.toml").read_text() for name in recipes.built_in()]
    values = [json.dumps(value).lower().replace("infinity", "inf") for value in VALUES] + ["1979-05-27", '"1e99T"']
    for draw in draws(1000):
        lines = draw.choice(texts).split("\n")
        kind = settings.Pretrain if "[model]" in lines else settings.Finetune
        key = draw.choice([line.partition(" =")[0] for line in lines] + list(kind.__dataclass_fields__))
        lines = [line for line in lines if not line.replace("-", "_").startswith(f"{key} =".replace("-", "_"))]
        lines.insert(draw.randrange(len(lines)), f"{key} = {draw.choice(values)}")
        content = "\n".join(lines).encode()
        path.write_bytes(content if draw.random() < 0.6 else changed_bytes(draw, content))
        with contextlib.suppress(UserError):
            resolve(kind, {"recipe": str(path)})
            accepted += 1
            recipe_shape(str(path))
    assert accepted


def test_source_syntax(tmp_path, monkeypatch, draws):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "here/data").parent)
    words = ["data", "data/", "sample.txt", "owner/name", "builtin:examples", "train", "1", "0", "e999", "nan", "inf"]
    words += [*"@@@::*?[]!-%\\ \n\0\udcff", "**", "a/", "٣", ".5", "a" * 300]
    found = 0
    for draw in draws(2000):
        with contextlib.suppress(UserError):
            texts = ["".join(draw.choices(words, k=draw.randint(0, 5))) for _ in range(draw.randint(1, 2))]
            for source in find_sources(texts):
                assert all(path.is_file() for path in source.files) and (source.weight is None or source.weight > 0)
                found += 1
    assert found


def test_data_files(tmp_path, draws):
    samples, read = sorted(SAMPLES.iterdir()), 0
    for draw in draws(1000):
        sample = draw.choice(samples)
        if sample.suffix == ".jsonl" and draw.random() < 0.6:
            content = json.dumps(changed_json(draw, json.loads(sample.read_text().split("\n")[0]))).encode()
        else:
            content = changed_bytes(draw, sample.read_bytes())
        (path := tmp_path / sample.name).write_bytes(content)
        with contextlib.suppress(UserError):
            for row in find_sources([str(path)])[0].rows(Columns().usable, Tally()):
                read += bool(Columns().read(row))
    assert read
