import contextlib
import json
import random
import re
import struct

import numpy as np
import pytest
from commands import refused, run, sentences, summary, write_rows, write_text
from shared_data import shared
from tokenizer_kinds import sentencepiece_like

from nanotrain.common import UserError
from nanotrain.data.corpus import token_file
from nanotrain.data.corpus.corpus import Corpus
from nanotrain.data.corpus.token_file import Header, TokenFile, TokenWriter
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import find_sources
from nanotrain.data.tokenizer import bpe, documents
from nanotrain.data.tokenizer.tokenizer import Tokenizer, tokenizer_in

TOKENIZER = bpe.train_bpe(sentences(100), 300)


def tokenized(folder, path, tokenizer=TOKENIZER, budget=None, parse_special=False):
    return Corpus(folder, None, parse_special).tokenized(find_sources([str(path)])[0], tokenizer, budget, Tally())


def ids_of(part):
    return part.files[0].read(0, part.count, 1 << 32).tolist()


@pytest.mark.parametrize("kind", ["bytes", "prepend", "metaspace"])
def test_documents_get_their_end_token_and_cutting_them_changes_no_id(tmp_path, kind):
    tokenizer = TOKENIZER if kind == "bytes" else sentencepiece_like(kind)
    texts = [" ".join(sentences(2000)), "Short </s> and <|endoftext|> quoted.", "\n".join(sentences(9000, 1))]
    expected = [
        id_ for text in texts for id_ in [*tokenizer.begin, *tokenizer.encode([text], [True])[0], tokenizer.end]
    ]
    ids = ids_of(tokenized(tmp_path / "out", write_rows(tmp_path / "a.jsonl", [{"text": t} for t in texts]), tokenizer))
    assert ids == expected and ids.count(tokenizer.end) == 3


@pytest.mark.parametrize("name", ["frankenstein.txt", "ntrex_urd.txt", "ntrex_zho-CN.txt", "wiki.test.raw"])
def test_a_real_file_gets_the_ids_that_it_gets_whole(tmp_path, name):
    path = shared(f"pretrain/{name}")
    text = path.read_text(encoding="utf-8-sig")
    tokenizer = bpe.train_bpe([text[:100_000]], 2000)
    assert ids_of(tokenized(tmp_path, path, tokenizer)) == [*tokenizer.encode([text], [True])[0], tokenizer.end]


def test_special_tokens_are_parsed_on_request_and_not_doubled(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "<|im_start|>a<|endoftext|>"}])
    assert ids_of(tokenized(tmp_path / "out", path, parse_special=True)) == [1, TOKENIZER.id_of("a"), 0]


def test_a_large_vocabulary_takes_four_bytes(tmp_path):
    vocab = {"</s>": 0, **{f"w{number}": number for number in range(1, 70_000)}}
    definition = TOKENIZER.definition | {"model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w1"}}
    definition |= {"pre_tokenizer": {"type": "WhitespaceSplit"}, "added_tokens": []}
    (tmp_path / "a.txt").write_text("w69999 w5")
    part = tokenized(tmp_path / "out", tmp_path / "a.txt", Tokenizer(json.dumps(definition), {}, ""))
    assert (ids_of(part), part.files[0].item_size) == ([69_999, 5, 0], 4)


def test_a_token_file_is_reused_only_for_the_same_content_and_tokenizer(tmp_path, capsys):
    path, out = write_text(tmp_path / "a.txt"), tmp_path / "out"
    first = tokenized(out, path)
    capsys.readouterr()
    assert tokenized(out, path.rename(tmp_path / "moved.txt")).files[0].path == first.files[0].path
    assert "Tokenizing" not in capsys.readouterr().err
    path.write_text((tmp_path / "moved.txt").read_text().replace("cat", "dog"))  # the same size
    assert ids_of(tokenized(out, path)) != ids_of(first)
    assert ids_of(tokenized(out, tmp_path / "moved.txt", bpe.train_bpe(["other"], 260))) != ids_of(first)
    expected = ids_of(first)
    first.files[0].path.write_bytes(first.files[0].path.read_bytes()[:-2])
    assert ids_of(tokenized(out, tmp_path / "moved.txt")) == expected


def test_new_weights_tokenize_nothing(tmp_path, capsys):
    a, b = write_text(tmp_path / "a.txt"), write_text(tmp_path / "b.txt", seed=1)
    run("prepare", "--data", f"{a}@1", f"{b}@1", "--out", tmp_path / "out")
    capsys.readouterr()
    run("prepare", "--data", f"{a}@9", f"{b}@1", "--out", tmp_path / "out")
    assert "ing " not in capsys.readouterr().err.partition("Tokenizer")[0]


def test_preparation_stops_at_its_budget_and_goes_on_after_an_interruption(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(documents, "_BATCH", 3000)
    path = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in sentences(2000)])
    whole = tokenized(tmp_path / "whole", path)
    part = tokenized(tmp_path / "out", path, budget=5000)
    assert ids_of(part) == ids_of(whole)[:5000] and part.files[0].count < 5100
    add = TokenWriter.add

    def failing(writer, *arguments):
        add(writer, *arguments)
        if writer.header.count > 9000:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TokenWriter, "add", failing)
        tokenized(tmp_path / "out", path)
    assert not list((tmp_path / "out").glob("*.tokens"))
    capsys.readouterr()
    assert tokenized(tmp_path / "out", path).files[0].path.read_bytes() == whole.files[0].path.read_bytes()
    assert "going on after" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(10))
def test_random_ids_come_back_and_any_damage_to_the_header_is_found(tmp_path, seed):
    draw, path, size = random.Random(seed), tmp_path / "a.tokens", 2 + seed % 2 * 2
    runs = [np.random.default_rng(seed).integers(256**size, size=draw.randrange(1, 500)) for _ in range(5)]
    with contextlib.closing(TokenWriter(path, Header(size, 0, 1000, 0, 0, 0, False, bytes(32), bytes(32)))) as writer:
        for ids in runs:
            writer.add(ids, 1, 1)
        writer.finish(True)
    whole = np.concatenate(runs)
    first = draw.randrange(len(whole))
    assert TokenFile(path).read(first, len(whole) - first, 1 << 32).tolist() == whole[first:].tolist()
    raw = path.read_bytes()
    for at in draw.sample(range(token_file.HEADER_SIZE), 30):
        path.write_bytes(raw[:at] + bytes([raw[at] ^ 1 << draw.randrange(8)]) + raw[at + 1 :])
        with pytest.raises(UserError):
            TokenFile(path)


@pytest.mark.parametrize(
    "magic,item", [(None, "<u2"), (20240520, "<u2"), (20240801, "<u4")], ids=["bare", "llm.c", "wide"]
)
def test_token_files_of_other_programs(tmp_path, base_model, pretraining, capsys, magic, item):
    ids = np.array(tokenizer_in(base_model, "").encode([" ".join(sentences(300))], [True])[0], item)
    path, flags = tmp_path / "train.bin", [*pretraining[2:], "--data", tmp_path / "train.bin"]

    def write(count=None):
        header = struct.pack("<3i", magic, 1, count or len(ids)).ljust(1024, b"\0") if magic else b""
        path.write_bytes(header + ids.tobytes())

    write()
    assert "--tokenizer" in refused(capsys, "pretrain", *flags)
    run("pretrain", *flags, "--tokenizer", base_model, "--out", tmp_path / "out")
    assert summary(tmp_path / "out")["sources"][0]["tokens"] == len(ids)
    flags += ["--tokenizer", base_model, "--out", tmp_path / "other"]
    ids[-5] = 300
    write()
    assert re.search(r"train\.bin .* 300.*--tokenizer", refused(capsys, "pretrain", *flags))
    if magic:
        write(2**31 - 1)
        assert re.search(r"train\.bin .* 2,147,483,647 ", refused(capsys, "pretrain", *flags))


def test_a_token_file_refuses_another_tokenizer(tmp_path, base_model, pretraining, capsys):
    run("prepare", *pretraining[:2], "--vocab-size", 270, "--out", tmp_path / "prepared")
    flags = ["--data", tmp_path / "prepared", "--model", base_model, "--out", tmp_path / "out"]
    assert re.search(r"\.tokens .* tokenizer", refused(capsys, "pretrain", *flags))
