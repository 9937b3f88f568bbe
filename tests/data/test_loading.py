"""Order, mixing and held-out data."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
from commands import run, sentences, summary, write_rows

from nanotrain.data.corpus.corpus import Tokenized
from nanotrain.data.corpus.token_file import TokenFile
from nanotrain.data.corpus.windows import window_loader
from nanotrain.data.datasets.dataset import DUPLICATES, OVERLAP, Dataset, row_loader
from nanotrain.data.datasets.loader import shuffled
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import Source


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_a_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, "key") for index in range(count)) == list(range(count))


def counting(tmp_path, first, count, weight=None):
    """A source whose tokens are first, first + 1, ..."""
    path = tmp_path / f"{first}.bin"
    path.write_bytes(np.arange(first, first + count, dtype="<u2").tobytes())
    return Tokenized(Source(path.name, (path,), weight), [TokenFile(path)], count)


def targets(examples):
    return [token for example in examples for token in example.rows[0].tokens[1:].tolist()]


@pytest.mark.parametrize("fraction", [0, None, 0.1, 0.9])
def test_each_epoch_has_every_window_once_and_no_held_out_one(tmp_path, fraction):
    parts = [counting(tmp_path, 0, 505), counting(tmp_path, 505, 3), counting(tmp_path, 508, 493)]
    loader = window_loader(parts, [], 10, 1 << 16, fraction, seed=1)
    held = targets(loader.held_out_examples())
    assert len(held) == 10 * {0: 0, None: 1, 0.1: 10, 0.9: 90}[fraction]
    first, second = (targets(loader.at(e * loader.epoch + i) for i in range(loader.epoch)) for e in (0, 1))
    assert sorted(first + held) == sorted(second + held) == list(range(1, 1001))
    assert sorted(first) != first != second
    reseeded = window_loader(parts, [], 10, 1 << 16, fraction, seed=2)
    assert targets(map(reseeded.at, range(loader.epoch))) != first


def test_a_mix_holds_at_every_point_and_small_sources_repeat(tmp_path):
    parts = [counting(tmp_path, 0, 9000, 85), counting(tmp_path, 10_000, 101, 10), counting(tmp_path, 20_000, 999, 5)]
    loader = window_loader(parts, [], 10, 1 << 16, 0.1, seed=0)
    drawn, held = Counter(), set(targets(loader.held_out_examples()))
    for position in range(2000):
        example = loader.at(position)
        drawn[example.rows[0].tokens[0] // 10_000] += 1
        assert all(abs(drawn[n] - (position + 1) * share) <= 1 for n, share in enumerate([0.85, 0.1, 0.05]))
        assert held.isdisjoint(targets([example]))
    assert {token // 10_000 for token in held} == {0, 1, 2}


def test_a_billion_tokens_need_no_table_and_no_replay(tmp_path):
    with (tmp_path / "big.bin").open("wb") as file:
        file.truncate(2_000_000_000)
    tracemalloc.start()
    part = Tokenized(Source("big", ()), [TokenFile(tmp_path / "big.bin")], 1_000_000_000)
    loader = window_loader([part], [], 256, 500, None, seed=0)
    assert [loader.at(position).length for position in (0, 100_000 * 256, 10**15)] == [256] * 3
    assert tracemalloc.get_traced_memory()[1] < 100_000
    tracemalloc.stop()


def rows_of(sequences, weight=None):
    rows = Dataset("rows", weight)
    for tokens in sequences:
        rows.add([(tokens, [False] + [True] * (len(tokens) - 1))], str(tokens).encode())
    return rows


def test_a_mix_of_rows_holds_by_tokens():
    tables = [
        rows_of([[0] + [n] * 100 for n in range(20)], 3),
        rows_of([[1] + [n] * (1 + n % 9) for n in range(50)], 1),
    ]
    loader, tokens = row_loader(tables, [], 0, 0, Tally()), Counter()
    for example in map(loader.at, range(3000)):
        tokens[example.rows[0].tokens[0]] += example.length
    assert tokens[0] / tokens.total() == pytest.approx(0.75, abs=0.005)


def test_copies_of_a_held_out_row_are_held_out_too():
    tally, tables = Tally(), [rows_of([[0, n % 20] for n in range(60)]), rows_of([[0, n] for n in range(20)])]
    loader = row_loader(tables, [], 0.25, 0, tally)
    held, trained = set(targets(loader.held_out_examples())), set(targets(loader.parts[0]))
    assert (len(held), len(trained), len(held | trained), tally[DUPLICATES]) == (5, 15, 20, 60)
    row_loader(tables, [rows_of([[0, 1], [0, 99]])], None, 0, tally)
    assert tally[OVERLAP] == 1


def test_a_run_says_how_often_a_source_repeats(tmp_path, pretraining, capsys):
    small = write_rows(tmp_path / "small.jsonl", [{"text": text} for text in sentences(12, 5)])
    run("pretrain", *pretraining[2:], "--data", f"{pretraining[1]}@1", f"{small}@3", "--out", tmp_path / "out")
    mix = summary(tmp_path / "out")["mix"]
    assert mix[1]["share"] == 0.75 and mix[1]["epochs"] == 18 / mix[1]["examples"] > 2
    assert f"75% of the run, {mix[1]['epochs']:.3g} epoch(s)" in capsys.readouterr().err
