"""A row that is too long loses some of the user's text, and none of the template's."""

import datetime
import json
import random
import re
import shutil

import pytest
from commands import refused, run, sentences, summary, write_rows, write_text
from reading import TOKENIZER, encoded, lines
from stock_templates import STOCK
from tokenizer_kinds import byte_level

from nanotrain.common import UserError
from nanotrain.data.chat import cutting
from nanotrain.data.chat.fields import Columns
from nanotrain.data.chat.templates import choose_template
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import find_sources

PLAIN = byte_level()
CHAT = choose_template(str(STOCK / "smollm2.jinja"), PLAIN, datetime.date(2000, 1, 1))
LAYOUT = re.compile(
    r"<\|im_start\|>system\n(.*)<\|im_end\|>\n<\|im_start\|>user\n(.*)<\|im_end\|>\n<\|im_start\|>assistant\n(.*)"
)


def cut(path, limit):
    encoder = RowEncoder(PLAIN, lambda: CHAT, Columns(), limit, False)
    return encoder.encode(find_sources([str(path)])[0], Tally()).at(0).rows[0]


@pytest.mark.parametrize("seed", range(30))
def test_the_template_survives_any_cut(saved, seed):
    draw = random.Random(seed)
    system, prompt, response = (" ".join(sentences(draw.choice([1, 5, 60]), f"{seed}{n}")) for n in range(3))
    limit = draw.randint(40, 200)
    example = cut(saved("a.jsonl", lines([{"system": system, "prompt": prompt, "response": response}])), limit)
    *earlier, answer = LAYOUT.fullmatch(PLAIN.decode(example.tokens.tolist())).groups()
    assert len(example.tokens) <= limit and PLAIN.decode(example.tokens[example.scored].tolist()) == answer
    assert answer and (response + "<|im_end|>").startswith(answer)
    for kept, whole in zip(earlier, (system, prompt), strict=True):
        half = len(kept) // 2
        assert half and whole.startswith(kept[:half]) and whole.endswith(kept[-half:])


def test_a_long_answer_keeps_its_prompt_and_a_long_prompt_its_answer(saved):
    long, short = " ".join(sentences(200)), "Which harbour is deepest?"
    example = cut(saved("a.jsonl", lines([{"system_prompt": "Hi", "prompt": short, "response": long}])), 100)
    assert LAYOUT.fullmatch(PLAIN.decode(example.tokens.tolist()))[2] == short and len(example.tokens) == 100
    example = cut(saved("a.jsonl", lines([{"system_prompt": "Hi", "prompt": long, "response": short}])), 100)
    assert LAYOUT.fullmatch(PLAIN.decode(example.tokens.tolist())).group(1, 3) == ("Hi", short + "<|im_end|>")


def test_a_length_that_the_template_fills_is_refused(saved):
    with pytest.raises(UserError, match=r"--seq-len \d+"):
        cut(saved("a.jsonl", lines([{"prompt": "a", "response": "b"}])), 12)


def test_a_long_text_is_tokenized_in_parts_to_the_same_windows(saved, monkeypatch):
    text = "\n".join(sentences(2000))
    path = saved("a.txt", text)
    whole = encoded(path, limit=64)
    monkeypatch.setattr("nanotrain.data.datasets.encoder._BATCH_CHARACTERS", 10_000)
    parts = encoded(path, limit=64)
    assert vars(parts.responses) == vars(whole.responses)
    assert vars(parts) | {"responses": None} == vars(whole) | {"responses": None}
    scored = [token for token, is_scored in zip(parts.tokens, parts.scored, strict=True) if is_scored]
    assert scored == [*TOKENIZER.encode([text], [True])[0][1:], TOKENIZER.end]


@pytest.mark.parametrize(
    "cut_rows, endless, is_chosen, outcome",
    [(0, 0, False, ""), (1, 0, False, "error"), (40, 40, True, "note"), (60, 60, True, "error")],
)
def test_how_many_rows_in_a_hundred_may_be_cut(capsys, cut_rows, endless, is_chosen, outcome):
    try:
        cutting.check_few_are_cut(cutting.Cuts([300] * cut_rows, 100, endless), 256, 2048, is_chosen, False)
    except UserError as error:
        assert outcome == "error" and "--seq-len 320" in str(error)
    else:
        assert capsys.readouterr().err.partition(":")[0] == outcome


def test_many_cuts_stop_a_run_until_they_are_allowed(tmp_path, base_model, capsys):
    examples = [{"prompt": str(n), "response": " ".join(sentences(1 + 40 * (n < 4)))} for n in range(20)]
    flags = ["--model", base_model, "--lora", "--data", write_rows(tmp_path / "a.jsonl", examples), "--steps", 2]
    flags += ["--out", tmp_path / "run"]
    assert re.search(r"\b4 .* 20 .* 256 .*--allow-cuts", refused(capsys, "finetune", *flags))
    run("finetune", *flags, "--allow-cuts", "--stop-after-minutes", 1e-9)
    run("finetune", *flags)
    assert summary(tmp_path / "run")["rows_truncated"] == {"exchanges": 0, "prompt": 0, "tail": 4}


def test_a_long_history_loses_its_oldest_exchanges_and_keeps_its_question(saved):
    history = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(sentences(61))]
    row = {"system_prompt": "Hi", "prompt": history, "completion": "Oban"}
    text = PLAIN.decode(cut(saved("a.jsonl", lines([row])), 150).tokens.tolist())
    system, *kept, answer = re.findall(r"<\|im_start\|>\w+\n(.*?)<\|im_end\|>", text)
    assert (system, answer) == ("Hi", "Oban") and len(kept) in range(3, 61, 2)
    assert kept == [turn["content"] for turn in history[-len(kept) :]]


@pytest.mark.parametrize("kind", ["response", "text", "pair"])
def test_rows_stay_whole_where_the_model_has_room(tmp_path, base_model, kind):
    model = shutil.copytree(base_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 4096}
    (model / "config.json").write_text(json.dumps(config))
    texts = [" ".join(sentences(1 + 200 * (n == 0), n)) for n in range(30)]
    forms = {"response": {"prompt": "a"}, "text": {}, "pair": {"prompt": "a", "rejected": "b"}}
    rows = [forms[kind] | {"chosen" if kind == "pair" else kind: text} for text in texts]
    prose = [] if kind == "pair" else [write_text(tmp_path / "a.txt")]  # whose windows must not change on a resume
    flags = ["--model", model, "--lora", "--steps", 2, "--out", tmp_path / "run"]
    flags += ["--data", write_rows(tmp_path / "a.jsonl", rows), *prose]
    run("finetune", *flags, "--stop-after-minutes", 1e-9)
    run("finetune", *flags)
    found = summary(tmp_path / "run")
    assert not any(found["rows_truncated"].values()) and 1024 < found["settings"]["seq_len"] < 4096
