"""Preferences, as people write them, become the same two rows."""

import csv
import io
import json
import random

import numpy as np
import pytest
from commands import sentences, write_rows
from shared_data import shared

from nanotrain.common import UserError
from nanotrain.data import Tally
from nanotrain.data.chat.fields import Columns
from nanotrain.data.datasets import dataset, pair_rows
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.data.sources import find_sources
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.run.audit import marked

ASKED = {"role": "user", "content": "What is two plus two?"}
FOUR, FIVE = ({"role": "assistant", "content": text} for text in ("Four.", "Five."))
PLAIN = {"prompt": ASKED["content"], "chosen": "Four.", "rejected": "Five."}
EARLIER = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
HH = "\n\nHuman: What is two plus two?\n\nAssistant: "


@pytest.fixture
def read(tmp_path, base_model):
    start = Pretrained(str(base_model))

    def read(rows, limit=250, options="", tally=None, **columns):
        path = write_rows(tmp_path / "pairs.jsonl", rows) if isinstance(rows, list) else rows
        (source,) = find_sources([f"{path}{options}"], None, Columns(**columns))
        assert source.holds_pairs(Columns(**columns))
        encoder = RowEncoder(start.tokenizer, lambda: start.template("instruction"), Columns(**columns), limit, False)
        return pair_rows.encode_pairs(encoder, source, Tally() if tally is None else tally)

    read.shown = lambda *given, **more: [marked(row, start.tokenizer) for row in read(*given, **more).at(0).rows]
    return read


@pytest.mark.parametrize(
    "row",
    [
        {"Question": ASKED["content"], "Chosen": "Four.", "REJECTED": "Five.", "id": 3},
        {"prompt": [ASKED], "chosen": [FOUR], "rejected": [FIVE]},
        {"prompt": [ASKED], "chosen": "Four.", "rejected": FIVE},
        {"prompt": ASKED["content"], "chosen": [FOUR], "rejected": FIVE},
        {"chosen": [ASKED, FOUR], "rejected": [ASKED, FIVE]},
        {"chosen": json.dumps([ASKED, FOUR]), "rejected": str([ASKED, FIVE])},
        {"prompt": [ASKED], "chosen": [ASKED, FOUR], "rejected": [ASKED, FIVE], "messages": [ASKED, FOUR]},
        {"chosen": HH + "Four.", "rejected": HH + "Five."},
        {"instruction": ASKED["content"], "input": "", "chosen_response": "Four.", "rejected_response": "Five."},
        {"input": {"messages": [ASKED]}, "preferred_output": [FOUR], "non_preferred_output": [FIVE]},
        {"messages": [ASKED, FOUR], "chosen": "Four.", "rejected": json.dumps(FIVE)},
        {"chosen": [ASKED, FOUR], "rejected": "Five.", "reasoning": "The judge can add."},
        {"prompt": HH.rstrip(), "chosen": " Four.", "rejected": " Five."},
    ],
    ids=range(13),
)
def test_every_form_gives_the_rows_of_the_plain_one(read, row):
    chosen, rejected = expected = read.shown([PLAIN])
    assert "two plus two?\n\n### Response:\n[[Four." in chosen and rejected == chosen.replace("Four", "Five")
    assert read.shown([row]) == expected


@pytest.mark.parametrize("name", ["plain", "question", "sharegpt", "whole_chats"])
def test_the_known_cases(read, name):
    row = PLAIN | ({"system": "Be brief."} if name == "question" else {})
    assert read.shown(shared(f"../cases/pairs_{name}.jsonl")) == read.shown([row])


def test_a_table_under_a_title_with_columns_of_other_names(read, saved):
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows([["Ratings"], [], ["Ask", "Good", "Bad"], PLAIN.values(), ["", "", ""]])
    path = saved("pairs.csv", text.getvalue())
    assert read.shown(path, options="#prompt=Ask,chosen=Good,rejected=Bad") == read.shown([PLAIN])


def test_whole_chats_take_the_system_message_of_their_prompt(read):
    prompt = [{"role": "system", "content": "Be brief."}, ASKED]
    row = {"prompt": prompt, "chosen": [ASKED, FOUR], "rejected": [ASKED, FIVE]}
    assert read.shown([row]) == read.shown([PLAIN | {"system": "Be brief."}])


def test_an_answer_in_json_is_text(read):
    assert '[[{"from": "Paris"}' in read.shown([PLAIN | {"chosen": '{"from": "Paris"}'}])[0]


@pytest.mark.parametrize("values", [("yes", "no"), (1, 0), ("True", "False"), (False, None)], ids=str)
def test_verdicts_on_a_response_are_no_pair(tmp_path, values):
    row = {"prompt": "Is it?", "chosen": values[0], "rejected": values[1]}
    for more, is_pair in (({"response": "It is."}, False), ({}, True)):
        (source,) = find_sources([str(write_rows(tmp_path / "a.jsonl", [row | more]))], None, Columns())
        assert source.holds_pairs(Columns()) == is_pair


def test_only_what_follows_the_common_turns_is_scored(read):
    chosen, rejected = read.shown([{"chosen": [*EARLIER, ASKED, FOUR], "rejected": [*EARLIER, ASKED, FIVE, *EARLIER]}])
    assert chosen.count("[[") == 1 and "[[Four" in chosen
    assert rejected.count("[[") == 2 and rejected.startswith(chosen.partition("[[")[0] + "[[Five")


@pytest.mark.parametrize(
    "rows,cause",
    [
        ([{"chosen": [ASKED, FOUR], "rejected": [EARLIER[0], FIVE]}], "line 1: .* differ in turn 1, before their"),
        ([{"chosen": "The sky is blue.", "rejected": "The sky is green."}], "--prompt-column"),
        ([{"chosen": [ASKED], "rejected": [ASKED, FIVE]}], "chosen does not end with the assistant's"),
        ([PLAIN | {"prompt": EARLIER}], "prompt ends with an answer that is neither"),
        ([PLAIN, {"prompt": "a", "response": "b"}], "line 2: expected a pair"),
        ([PLAIN | {"rejected": "Four. "}], "no pair to learn from: 1 .* are the same"),
    ],
)
def test_what_is_no_pair_is_refused(read, rows, cause):
    with pytest.raises(UserError, match=cause):
        read(rows)


def test_pairs_that_teach_nothing_are_dropped_and_counted(read):
    tally, long = Tally(), " ".join(sentences(30))
    late = PLAIN | {"chosen": long + " Yes.", "rejected": long + " No."}
    table = read([PLAIN, PLAIN | {"rejected": "Four."}, PLAIN | {"rejected": None}, late], limit=100, tally=tally)
    assert (len(table), table.read, table.dropped) == (1, 4, 3)
    assert tally[pair_rows.IDENTICAL] == tally[pair_rows.EMPTY_ANSWER] == tally[pair_rows.IDENTICAL_WHEN_CUT] == 1


def test_a_pair_that_is_cut_keeps_one_prompt_and_the_starts_of_its_answers(read):
    draw = random.Random(0)
    rows = [{key: " ".join(sentences(draw.choice([1, 3, 9]), draw.random())) for key in PLAIN} for _ in range(60)]
    whole, cut = read(rows, limit=1000), read(rows, limit=90)
    assert len(cut) == len(rows) and len(cut.cut) > 20 and cut.row_lengths.max() == 90
    for before, after in zip(map(whole.at, range(60)), map(cut.at, range(60)), strict=True):
        np.testing.assert_array_equal(*(row.tokens[~row.scored] for row in after.rows))
        for old, new in zip(before.rows, after.rows, strict=True):
            assert new.targets
            np.testing.assert_array_equal(new.tokens[new.scored], old.tokens[old.scored][: new.targets])


def test_no_held_out_prompt_is_trained_on_with_other_answers(read):
    answers = sentences(3, 5)
    rows = [{"prompt": text, "chosen": answer, "rejected": "No."} for text in sentences(20) for answer in answers]
    loader = dataset.row_loader([read(rows)], [], 0.25, 0, Tally())
    trained, held_out = (
        {pair.rows[0].tokens[~pair.rows[0].scored].tobytes() for pair in pairs}
        for pairs in (loader.distinct(1000), loader.held_out_examples())
    )
    assert len(held_out) == 5 and len(trained) == 15 and not trained & held_out
