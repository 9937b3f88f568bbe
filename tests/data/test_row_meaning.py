"""What is learned from a row is what its author meant, or the row is refused with the cure."""

import json

import pyarrow
import pytest
from commands import refused, run, summary
from pyarrow import parquet
from reading import learned, lines, table, tokens

import nanotrain
from nanotrain.common import UserError
from nanotrain.data.chat.fields import Columns
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import find_sources


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def conversations(path):
    return [Columns().read(row).value for row in find_sources([str(path)])[0].rows(Columns().usable, Tally())]


@pytest.mark.parametrize(
    "column, value", [("category", "billing"), ("label", 0), ("label_id", 3), ("Sentiment", "good")]
)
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
    [
        *[("label", True, False), ("thumbs", "Up", "Down"), ("rating", "good", "bad"), ("kto_tag", 1, 0)],
        *[("is_bad", 0, 1), ("isCorrect", True, False), ("thumbs-up", 1, 0), ("feedback", "thumbsUp", "thumbsDown")],
        *[("thumbs", "👍🏻", "👎🏻"), ("label", "WAHR", "FALSCH"), ("vote", "upvote", "downvote"), ("skip", "", "yes")],
    ],
)
def test_answers_marked_as_bad_are_not_learned(saved, column, good, bad):
    rows = [{"prompt": "2+2", "response": "4", column: good}, {"prompt": "2+2", "response": "5", column: bad}]
    for path in (saved("a.jsonl", lines(rows)), saved("a.csv", table(rows))):
        with pytest.raises(UserError, match=f"#marks={column.lower()}"):
            tokens(path)
        assert learned(f"{path}#marks={column}") == ["4$"]
        assert learned(f"{path}#marks=none") == ["4$", "5$"]


def test_a_label_that_may_judge_the_answers_is_asked_about(saved):
    path = saved("a.jsonl", lines({"prompt": "a", "response": str(n), "label": n % 2} for n in range(4)))
    with pytest.raises(UserError, match="#marks=label"):
        tokens(path)
    assert learned(f"{path}#marks=label") == ["1$", "3$"]
    classes = [{"prompt": str(n), "response": ["ham", "spam"][n % 2], "label": n % 2} for n in range(4)]
    with pytest.raises(UserError, match="--ignore-columns label"):
        tokens(path := saved("b.jsonl", lines(classes)))
    assert learned(path, ignored=frozenset(["label"])) == ["ham$", "spam$"] * 2


def test_grades_are_no_marks(saved):
    path = saved("a.jsonl", lines({"prompt": "a", "response": str(n), "rating": n} for n in range(3)))
    assert learned(path) == ["0$", "1$", "2$"]


@pytest.mark.parametrize("key", ["train", "training", "loss", "loss_weight", "weight", "lossWeight", "compute_loss"])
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
    with pytest.raises(UserError, match=r"'with'.* arguments"):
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
        {"question": "a", "reasoning_content": "why", "answer": "b"},
        [turn("user", "a"), turn("assistant", "b", reasoningContent="why")],
        [turn("user", "a"), turn("assistant", "b", reasoning={"text": "why"})],
        [turn("user", "a"), turn("assistant", "b", reasoning_details=[{"type": "reasoning.text", "text": "why"}])],
        [turn("user", "a"), turn("assistant", [{"type": "reasoning", "summary": [{"text": "why"}]}, "b"])],
        [turn("user", "a"), turn("assistant", "why", channel="analysis"), turn("assistant", "b", channel="final")],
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
    with pytest.raises(UserError, match="--objective dpo") as refusal:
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
    [("promt=a", "prompt"), ("sheet=a", "sheet.*a.txt"), ("text=a", "column.*a.txt")],
)
def test_an_option_that_cannot_apply_is_refused(saved, options, message):
    with pytest.raises(UserError, match=message):
        tokens(f"{saved('a.txt', 'Some words')}#{options}")


def test_no_escape_in_a_file_reaches_the_terminal(saved, base_model, capsys):
    evil = "\x1b]0;title\x07\x9b31m"
    path = saved("a.csv", table([{evil: "a", "b": "c"}]))
    printed = refused(capsys, "finetune", "--model", base_model, "--data", path, "--out", path.parent / "out")
    with pytest.raises(UserError) as refusal:
        tokens(path)
    path = saved(f"in/{evil}.csv", table([{"prompt": evil, "response": evil, evil: "a"}]))
    run("finetune", "--model", base_model, "--data", path.parent, "--dry-run")
    for text in (printed, str(refusal.value), capsys.readouterr().err):
        assert "title" in text and not set(text) & set("\x1b\x07\x9b")


@pytest.mark.parametrize(
    "column, good, bad",
    [("status", "approved", "rejected"), ("flagged", False, True), ("rating", 1, -1), ("feedback.vote", "up", "down")],
)
def test_the_cure_for_a_doubtful_mark_keeps_good_and_unrated_rows(saved, column, good, bad):
    name, _, key = column.partition(".")
    rows = [{"prompt": "a", "response": n, name: {key: v} if key else v} for n, v in enumerate([good, bad, None])]
    path = saved("a.jsonl", lines(rows))
    with pytest.raises(UserError, match=f"#marks={column}"):
        tokens(path)
    assert learned(f"{path}#marks={column}") == ["0$", "2$"]
    with pytest.raises(UserError, match=r"typo.*#marks"):
        tokens(f"{path}#marks=typo")


def test_named_marks_apply_to_texts(saved):
    path = saved("a.jsonl", lines([{"text": "My card", "ok": True}, {"text": "Spam", "ok": False}]))
    assert tokens(f"{path}#marks=ok") == tokens(saved("b.txt", "My card"))
    with pytest.raises(UserError, match="#marks"):
        Columns(text_only=True).of({"marks": "ok"})


def test_the_rejected_answer_of_a_pair_is_no_mark(saved):
    path = saved("a.jsonl", lines([{"prompt": "a", "chosen": "No", "rejected": "Yes"}]))
    assert learned(f"{path}#response=chosen") == ["No$"]


@pytest.mark.parametrize(
    "answer, beside, message",
    [
        (turn("assistant", "b", mask=1), {}, "mask 1.* weight"),
        (turn("assistant", "b", rating=-1), {}, "rating -1.* weight"),
        (turn("assistant", [{"text": "b", "train": False}]), {}, "part.* off"),
        (turn("assistant", "b"), {"loss_mask": [0, 0]}, "loss_mask.*#marks=none"),
        (turn("assistant", [{"text": "Oban", "label": "PORT"}]), {}, "PORT"),
        (turn("assistant", "", tool_calls=[{"function": {"name": "tide"}, "with": {"a": 1}}]), {}, "'with'"),
        (turn("assistant", "b", train_detail=[{"begin_offset": 0, "train": False}]), {}, "train_detail.* weight"),
    ],
)
def test_what_would_be_passed_over_in_a_turn_is_refused(saved, answer, beside, message):
    with pytest.raises(UserError, match=message):
        tokens(saved("a.jsonl", lines([{"messages": [turn("user", "a"), answer], **beside}])))


CALL, RESULT = {"name": "tide", "arguments": {"port": "Oban"}}, {"metres": 3}


@pytest.mark.parametrize(
    "calling, result",
    [
        (turn("assistant", None, toolCalls=[CALL]), turn("tool", RESULT)),
        (turn("assistant", "", tool_calls=CALL), turn("tool", json.dumps(RESULT))),
        (turn("assistant", "", function_call=json.dumps(CALL)), turn("function", RESULT)),
        (turn("tool_call", json.dumps(CALL)), turn("tool_response", RESULT)),
        (
            turn("assistant", "", tool_calls=[{"function": "tide", "arguments": json.dumps('{"port": "Oban"}')}]),
            turn("tool", [{"type": "text", "text": json.dumps(RESULT)}]),
        ),
        ({"type": "ai", "content": "", "additional_kwargs": {"tool_calls": [CALL]}}, turn("tool", RESULT)),
        ({"type": "function_call", **CALL}, {"type": "function_call_output", "output": RESULT}),
        (
            turn("assistant", [{"type": "tool_use", "id": "1", "name": "tide", "input": CALL["arguments"]}]),
            turn("user", [{"type": "tool_result", "tool_use_id": "1", "content": json.dumps(RESULT)}]),
        ),
        (
            {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": CALL["arguments"]}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": RESULT}}]},
        ),
    ],
)
def test_calls_and_results_as_each_api_writes_them(saved, calling, result):
    (found,) = conversations(saved("a.jsonl", lines([{"messages": [calling, result]}])))
    assert [(m["role"], m["content"]) for m in found.messages] == [("assistant", ""), ("tool", '{"metres": 3}')]
    assert [call["function"] for call in found.messages[0]["tool_calls"]] == [CALL]


def test_tools_in_the_system_turn_and_calls_beside_a_response(saved):
    rows = [
        {"messages": [turn("system", "a", functions='[{"name": "tide"}]')]},
        {"prompt": "a", "response": "", "tool_calls": [CALL]},
    ]
    listing, calling = conversations(saved("a.jsonl", lines(rows)))
    assert listing.tools == [{"name": "tide"}] and calling.messages[1]["tool_calls"][0]["function"] == CALL


@pytest.mark.parametrize(
    "row",
    [
        {"systemInstruction": {"parts": [{"text": "s"}]}, "prompt": "a", "response": "b"},
        {"system_message": "s", "messages": {"role": ["user", "assistant"], "content": ["a", "b"]}},
        {"system": "s", "input": [turn("user", "a")], "output": "b", "reasoning": "off"},
        {"system_prompt": "s", "prompt": "a", "response": "b", "thinking": True, "tool_calls": 2},
    ],
)
def test_other_spellings_of_one_exchange(saved, row):
    clean = {"messages": [turn("system", "s"), turn("user", "a"), turn("assistant", "b")]}
    assert tokens(saved("a.jsonl", lines([row]))) == tokens(saved("b.jsonl", lines([clean])))


def test_alpacas_text_column_does_not_stand_in_for_an_empty_output(saved):
    rows = [{"instruction": "a", "input": "", "output": output, "text": f"### a {output}"} for output in ("", "b")]
    assert learned(saved("a.jsonl", lines(rows))) == ["b$"]


@pytest.mark.parametrize(
    "name, text",
    [("a.jsonl", lines([json.dumps({"prompt": "a", "response": "b"})])), ("a.yaml", "- prompt: a\n  response: b\n")],
)
def test_rows_are_not_learned_as_text_unasked(saved, name, text):
    with pytest.raises(UserError, match=r"#(text|format)=text") as refusal:
        tokens(path := saved(name, text))
    assert "response" in learned(f"{path}#{str(refusal.value).rpartition('#')[2].rstrip('.')}")[0]


def test_where_most_rows_spell_out_special_tokens_the_user_says_what_they_are(tmp_path, saved, base_model, capsys):
    path = saved("a.jsonl", lines({"prompt": f"{n}<|im_start|>", "response": "b"} for n in range(20)))
    flags = ["--model", base_model, "--lora", "--data", path, "--steps", 1, "--out", tmp_path / "out"]
    assert "--no-parse-special-tokens" in refused(capsys, "finetune", *flags)
    run("finetune", *flags, "--no-parse-special-tokens", "--dry-run")
    run("finetune", *flags, "--parse-special-tokens")
    losses = [
        nanotrain.evaluate(tmp_path / "out", path, parse_special_tokens=way)["loss"] for way in (None, True, False)
    ]
    assert losses[0] == losses[1] != losses[2]
