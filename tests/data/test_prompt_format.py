import shlex

import pytest
from commands import refused, run

from nanotrain.common import UserError
from nanotrain.data.chat.fields import Columns, PromptFormat
from nanotrain.data.read.row import row_of

ROW = {"Title": "T", "Body Text": "B {title}", "context": "C", "answer": "A"}
CHAT = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}


def prompt_of(row, text, is_inherited=False, **columns):
    content = Columns(prompt_format=PromptFormat(text, is_inherited), **columns).read(row_of(row.items(), "row 1"))
    return content.value.messages[0]


@pytest.mark.parametrize(
    "row,text,options,expected",
    [
        (ROW, r"{title}:\n{BODY text}", {}, "T:\nB {title}"),
        (ROW, '{title} as {"a": {"b": 1}}, {} or {{title}}', {}, 'T as {"a": {"b": 1}}, {} or {title}'),
        (ROW, "{context} / {title}", {"prompt": "title"}, "C / T"),
        (CHAT, "Ask: {prompt}", {}, "Ask: Q"),
        (CHAT, "Ask: {text}", {"is_inherited": True}, "Ask: Q"),
        ({"question": "Q", "answer": "A"}, "Ask: {text}", {"is_inherited": True}, "Ask: Q"),
        ({"text": "X", "new": "Q", "answer": "A"}, "Ask: {text}", {"is_inherited": True, "prompt": "new"}, "Ask: Q"),
    ],
)
def test_a_format_makes_the_prompt(row, text, options, expected):
    assert prompt_of(row, text, **options) == {"role": "user", "content": expected}


@pytest.mark.parametrize(
    "row,text,options,problem",
    [
        (ROW, "No names", {}, "--prompt-format"),
        (ROW, "{titel}", {}, "'titel'.* title, body_text"),
        (ROW, "{title} {body}", {}, r"body\b.* title, body_text.*--prompt-format"),
        (ROW, "{title} {answer}", {}, "--prompt-format.*{answer}"),
        (ROW, "{title}", {"prompt": "body text"}, "body_text.*{title}.*--prompt-format"),
        (ROW, "{title.__class__}", {}, "'title.__class__'"),
        (CHAT, "{title} {body}", {"is_inherited": True}, r"\btitle\b.* messages.*--prompt-format"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(row, text, options, problem):
    with pytest.raises(UserError, match=problem):
        prompt_of(row, text, **options)


@pytest.mark.parametrize("header,first", [("My Ticket,Team", "my_ticket"), ("label,sentence", "sentence")])
def test_two_unknown_columns_are_refused_with_flags_that_work(base_model, saved, capsys, header, first):
    flags = ["--lora", "--model", base_model, "--data", saved("a.csv", f"{header}\nthe cat,a dog\n"), "--dry-run"]
    added = shlex.split(refused(capsys, "finetune", *flags).partition(", add ")[2])
    assert added[:2] == ["--prompt-column", first]
    run("finetune", *flags, *added)


def test_a_system_message_fills_in_where_a_row_has_none(base_model, saved, capsys):
    data = saved("a.csv", "system_prompt,prompt,response\n,Q,A\nOwn,R,B\n")
    flags = ["--lora", "--model", base_model, "--dry-run", "--system", "Given"]
    run("finetune", *flags, "--data", data, "--template", "chatml")
    printed = capsys.readouterr().err
    assert "system\nGiven" in printed and "system\nOwn" in printed and "1 row(s) have a system message" in printed
    assert "--template" in refused(capsys, "finetune", *flags, "--data", data, "--template", "none")
    assert "--system" in refused(capsys, "finetune", *flags, "--data", saved("a.txt", "The cat sat."))
