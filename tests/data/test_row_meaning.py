"""What is learned from a row is what its author meant, or the row is refused with the cure."""

import json

import pyarrow
import pytest
from commands import refused, run, summary
from pyarrow import parquet
from reading import learned, lines, table, tokens

from nanotrain.common import UserError
from nanotrain.data.fields import Columns
from nanotrain.data.readers.row import Tally
from nanotrain.data.sources import find_sources


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def conversations(path):
    return [Columns().read(row).value for row in find_sources([str(path)])[0].rows(Columns().usable, Tally())]


@pytest.mark.parametrize("column, value", [("category", "billing"), ("label", 0), ("Sentiment", "good")])
def test_a_text_with_a_label_needs_its_columns_named(saved, column, value):
    path = saved("a.csv", table([{"id": 1, "text": "My card", column: value}]))
    with pytest.raises(UserError, match=f"--prompt-column text --response-column {column.lower()}.*--text-column text"):
        tokens(path)
    assert learned(path, prompt="text", response=column) == [f"{value}$"]
    assert tokens(path, text="text") == tokens(saved("b.txt", "My card"))


def test_a_text_with_its_origin_is_a_text(saved):
    row = {"text": "My card", "id": 7, "url": "a.example", "token_count": 2, "meta": {"a": 1}}
    assert tokens(saved("a.jsonl", lines([row]))) == tokens(saved("b.txt", "My card"))


@pytest.mark.parametrize(
    "column, good, bad",
    [("label", True, False), ("thumbs", "Up", "Down"), ("rating", "good", "bad"), ("kto_tag", 1, 0), ("is_bad", 0, 1)],
)
def test_answers_marked_as_bad_are_not_learned(saved, column, good, bad):
    rows = [{"prompt": "2+2", "response": "4", column: good}, {"prompt": "2+2", "response": "5", column: bad}]
    for path in (saved("a.jsonl", lines(rows)), saved("a.csv", table(rows))):
        assert learned(path) == ["4$"]
        assert learned(f"{path}#marks=none") == ["4$", "5$"]


def test_a_label_that_may_judge_the_answers_is_asked_about(saved):
    path = saved("a.jsonl", lines({"prompt": "a", "response": str(n), "label": n % 2} for n in range(4)))
    with pytest.raises(UserError, match="#marks=label to learn only the good ones"):
        tokens(path)
    assert learned(f"{path}#marks=label") == ["1$", "3$"]
    classes = [{"prompt": str(n), "response": ["ham", "spam"][n % 2], "label": n % 2} for n in range(4)]
    assert learned(saved("b.jsonl", lines(classes))) == ["ham$", "spam$"] * 2


@pytest.mark.parametrize("key", ["train", "training", "loss", "loss_weight", "weight"])
@pytest.mark.parametrize("off, on", [(False, True), (0, 1), (0.0, 1.0), ("false", "TRUE")])
def test_turns_that_are_switched_off_are_not_scored(saved, key, off, on):
    turns = [turn("user", "a"), turn("assistant", "b", **{key: off}), turn("user", "c")]
    assert learned(saved("a.jsonl", lines([[*turns, turn("assistant", "d", **{key: on})]]))) == ["d$"]


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_tool_arguments_under_any_usual_key(saved, key):
    calling = turn("assistant", "", tool_calls=[{"name": "tide", key: {"port": "Oban"}}])
    (found,) = conversations(saved("a.jsonl", lines([{"messages": [calling]}])))
    assert found.messages[0]["tool_calls"][0]["function"] == {"name": "tide", "arguments": {"port": "Oban"}}


def test_tool_arguments_under_an_unknown_key_are_refused(saved):
    calling = turn("assistant", "", tool_calls=[{"name": "tide", "with": {"port": "Oban"}}])
    with pytest.raises(UserError, match=r"has 'with'\. Call that key arguments"):
        conversations(saved("a.jsonl", lines([{"messages": [calling]}])))


def tool_row(name, arguments):
    schema = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
    calling = turn("assistant", "", tool_calls=[{"function": {"name": name, "arguments": arguments}}])
    return {"messages": [turn("user", "a"), calling], "tools": [{"type": "function", "function": schema}]}


def test_parquet_gives_the_tools_and_calls_that_json_had(tmp_path, saved):
    rows = [tool_row("tide", {"days": 2, "port": "Oban"}), tool_row("price", {"days": 0.5, "item": "kelp"})]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "structs.parquet")
    typed = {key: pyarrow.array([json.dumps(row[key]) for row in rows], pyarrow.json_()) for key in rows[0]}
    parquet.write_table(pyarrow.table(typed), tmp_path / "json.parquet")

    def spelled(path):  # 2 equals 2.0, but is not written so
        return json.dumps([(row.messages, row.tools) for row in conversations(path)])

    assert spelled(tmp_path / "structs.parquet") == spelled(tmp_path / "json.parquet")
    assert spelled(tmp_path / "structs.parquet") == spelled(saved("a.jsonl", lines(rows)))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [turn("user", "a"), turn("assistant", "b", reasoning="why")]},
        {"messages": [turn("user", "a"), turn("assistant", "b", thinking="why")]},
        {"messages": [turn("user", "a"), turn("assistant", [{"type": "thinking", "thinking": "why"}, "b"])]},
        {"question": "a", "reasoning": "why", "answer": "b"},
    ],
)
def test_reasoning_is_learned(saved, row):
    assert learned(saved("a.jsonl", lines([row]))) == ["<think>\nwhy\n</think>\n\nb$"]


def test_parts_that_hold_a_value(saved):
    turns = [turn("user", [{"type": "text", "value": "a"}]), turn("assistant", [{"type": "text", "value": "b"}])]
    assert learned(saved("a.jsonl", lines([{"messages": turns}]))) == ["b$"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {
            "chosen": [turn("user", "a"), turn("assistant", "b")],
            "rejected": [turn("user", "a"), turn("assistant", "c")],
        },
        {
            "conversations": [{"from": "human", "value": "a"}],
            "chosen": {"from": "gpt", "value": "b"},
            "rejected": {"from": "gpt", "value": "c"},
        },
    ],
)
def test_pairs_are_refused_as_pairs_and_the_cure_works(saved, row):
    path = saved("a.jsonl", lines([row]))
    with pytest.raises(UserError, match="preference pair") as refusal:
        tokens(path)
    option = str(refusal.value).rpartition("#")[2].rstrip(".")
    assert tokens(f"{path}#{option}") == tokens(saved("b.jsonl", lines([{"prompt": "a", "response": "b"}])))


def test_each_source_may_name_its_own_columns(tmp_path, saved, base_model):
    first = saved("a.csv", table([{"Ticket": "a", "Team Name": "b"}]))
    second = saved("b.jsonl", lines([{"q": "c", "r": "d"}]))
    sources = [f"{first}#prompt=Ticket,response=Team Name@2", f"{second}@1"]
    flags = ["--prompt-column", "q", "--response-column", "r", "--steps", 1, "--out", tmp_path / "run"]
    run("finetune", "--model", base_model, "--lora", "--data", *sources, *flags)
    assert [source["fields"] for source in summary(tmp_path / "run")["sources"]] == [
        {"ticket/team_name": 1},
        {"q/r": 1},
    ]


@pytest.mark.parametrize(
    "options, message",
    [("promt=a", "Give a value, once, to: prompt"), ("sheet=a", "no spreadsheet"), ("text=a", "plain text")],
)
def test_an_option_that_cannot_apply_is_refused(saved, options, message):
    with pytest.raises(UserError, match=message):
        tokens(f"{saved('a.txt', 'Some words')}#{options}")


def test_no_escape_in_a_file_reaches_the_terminal(saved, base_model, capsys):
    evil = "\x1b]0;title\x07\x9b31m"
    path = saved("a.csv", table([{evil: "a", "b": "c"}]))
    printed = refused(capsys, "finetune", "--model", base_model, "--data", path)
    with pytest.raises(UserError) as refusal:
        tokens(path)
    path = saved(f"in/{evil}.csv", table([{"prompt": evil, "response": evil, evil: "a"}]))
    run("finetune", "--model", base_model, "--data", path.parent, "--dry-run")
    for text in (printed, str(refusal.value), capsys.readouterr().err):
        assert "title" in text and not set(text) & set("\x1b\x07\x9b")
