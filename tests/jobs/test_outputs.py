"""An output has one writer, replaces nothing unasked, and holds what its input held."""

import json

import pytest
from commands import refused, run, status_of, write_rows

from nanotrain.common import files
from nanotrain.data.tokenizer.tokenizer import Tokenizer
from nanotrain.formats import answer_files
from nanotrain.inference.answers import BLOCK_ROWS
from nanotrain.jobs import export


@pytest.fixture
def answering(tmp_path, base_model):
    rows = [{"prompt": f"The cat {n}", "response": "sat", "id": "x" * 2000} for n in range(3 * BLOCK_ROWS)]
    data = write_rows(tmp_path / "in.jsonl", rows)
    return ["--model", base_model, "--data", data, "--max-new-tokens", 1, "--out", tmp_path / "out.jsonl"]


def after_first_block(monkeypatch, action):
    append = answer_files.AnswerFile.append

    def append_and_act(self, *arguments):
        append(self, *arguments)
        if self.progress.rows == BLOCK_ROWS:
            action()

    monkeypatch.setattr(answer_files.AnswerFile, "append", append_and_act)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("flags, name", [([], "out"), (["--gguf"], "out.gguf")])
def test_a_second_export_to_one_place_is_refused(tmp_path, base_model, monkeypatch, flags, name):
    arguments, load, statuses = ["--model", base_model, *flags, "--out", tmp_path / name], export._plain_model, []

    def load_beside_another(*given):
        monkeypatch.undo()
        statuses.append(status_of("export", *arguments, "--dtype", "bf16"))
        return load(*given)

    monkeypatch.setattr(export, "_plain_model", load_beside_another)
    run("export", *arguments)
    assert statuses == [2] and not list(tmp_path.glob(".*"))


def test_a_file_that_appears_during_an_export_stays(tmp_path, base_model, monkeypatch, capsys):
    out, load = tmp_path / "out.gguf", export._plain_model
    monkeypatch.setattr(export, "_plain_model", lambda *given: out.write_text("mine") and load(*given))
    assert "exists already" in refused(capsys, "export", "--model", base_model, "--gguf", "--out", out)
    assert out.read_text() == "mine"


def test_answers_have_one_writer(tmp_path, answering, capsys):
    with files.writing_alone(tmp_path / "out.jsonl"):
        for command in ("generate", "evaluate"):
            assert "another process" in refused(capsys, command, *answering)


def test_a_job_that_overwrites_goes_on_where_it_stopped(tmp_path, answering, monkeypatch, capsys):
    (out := tmp_path / "out.jsonl").write_text("earlier")
    after_first_block(monkeypatch, interrupt)
    assert status_of("generate", *answering, "--overwrite") == 130 and out.read_text() == "earlier"
    run("generate", *answering, "--overwrite")  # starting again would meet the interrupt again
    assert len(out.read_text().splitlines()) == 3 * BLOCK_ROWS


def test_a_file_that_appears_meanwhile_stays_and_so_do_the_answers(tmp_path, answering, monkeypatch, capsys):
    out = tmp_path / "out.jsonl"
    after_first_block(monkeypatch, lambda: out.write_text("mine"))
    assert "has appeared" in refused(capsys, "generate", *answering) and out.read_text() == "mine"
    out.rename(tmp_path / "mine")
    run("generate", *answering)
    assert len(out.read_text().splitlines()) == 3 * BLOCK_ROWS


@pytest.mark.parametrize("command", ["generate", "evaluate"])
def test_an_input_that_shrinks_is_an_error(tmp_path, answering, monkeypatch, capsys, command):
    data, run_ = tmp_path / "in.jsonl", answer_files.AnswerFile.__init__
    half = "".join(data.read_text().splitlines(keepends=True)[: 2 * BLOCK_ROWS])
    monkeypatch.setattr(answer_files.AnswerFile, "__init__", lambda *given: data.write_text(half) and run_(*given))
    assert "has changed" in refused(capsys, command, *answering) and not (tmp_path / "out.jsonl").exists()


def test_a_huge_row_is_named_before_it_is_tokenized_whole(tmp_path, base_model, monkeypatch, capsys):
    rows = [{"prompt": "The cat", "response": "sat"}, {"prompt": "the cat " * 1_000_000, "response": "sat"}]
    flags, encode = ["--model", base_model, "--data", write_rows(tmp_path / "in.jsonl", rows)], Tokenizer.encode
    sizes = []
    monkeypatch.setattr(Tokenizer, "encode", lambda *given: sizes.extend(map(len, given[1])) or encode(*given))
    run("generate", *flags, "--max-new-tokens", 1, "--out", tmp_path / "out.jsonl")
    assert "line 2" in capsys.readouterr().err
    answers = [json.loads(line)["prediction"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [answer is None for answer in answers] == [False, True]
    for command in (["evaluate"], ["finetune", "--dry-run"], ["finetune", "--dry-run", "--reward", "exact_match"]):
        assert "line 2" in refused(capsys, *command, *flags)
    assert max(sizes) < 100_000
