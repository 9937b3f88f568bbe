"""Under every template that TRL ships, a response is trained after just the prompt that later commands send."""

import datetime
import itertools

import pytest
from data.test_stock_templates import SYSTEM, TOKENIZER, TOOLS, answer, call_and_result, tokens_and_mask, user
from stock_templates import SOURCES, STOCK

from nanotrain.common import UserError
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.templates import choose_template
from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.data.read.row import Tally
from nanotrain.inference import generator

WRAP_ANSWERS = ("cohere2", "diffusion", "inkling", "muse")  # in marks of their own; no family that loads has these
LONG_AGO = datetime.date(2001, 2, 3)
INLINE = {"role": "assistant", "content": "<think>\nReason 2\n</think>\n\nAnswer 2"}
PLAIN = [
    Conversation([user(1), answer(2)]),
    Conversation([SYSTEM, user(1), answer(2), user(3), answer(4)]),
    Conversation([user(1), answer(2) | {"weight": 0}, user(3), answer(4), user(5)]),
    Conversation([user(1), *call_and_result(2), answer(4), user(5), answer(6)], TOOLS),
]
REASONED = [
    Conversation([user(1), answer(2, True)]),
    Conversation([user(1), INLINE]),
    Conversation([user(1), answer(2, True), user(3), answer(4, True)]),
    Conversation([user(1), *call_and_result(2, True), answer(4, True)], TOOLS),
]


def trained(template, conversations):
    """For each scored response: its row, its turn, the tokens before it, and its own."""
    for conversation in conversations:
        try:
            rows = [(row, *tokens_and_mask(template.spans(row, Tally()))) for row in template.divided(conversation)]
        except UserError:  # test_stock_templates.py lists these
            continue
        found = []
        for row, tokens, mask in rows:
            turns = [at for at, m in enumerate(row.messages) if m["role"] == "assistant" and m.get("weight") != 0]
            runs = [list(run) for flag, run in itertools.groupby(range(len(mask)), mask.__getitem__) if flag]
            found += [(row, at, tokens[: r[0]], tokens[r[0] : r[-1] + 1]) for at, r in zip(turns, runs, strict=True)]
        wanted = [at for at, m in enumerate(conversation.messages) if m["role"] == "assistant" and "weight" not in m]
        assert sorted(at for _, at, _, _ in found) == wanted
        yield from found


@pytest.mark.parametrize("name", [name for name in SOURCES if not name.startswith("glm") or "training" in name])
def test_the_trained_prompt_is_the_one_that_is_sent(tmp_path, name):
    for conversations in (PLAIN, REASONED, PLAIN + REASONED):
        template = choose_template(str(STOCK / f"{name}.jinja"), TOKENIZER, LONG_AGO)
        found = list(trained(template, conversations))
        if fitted := template.fitted_to_responses():
            template, found = fitted, list(trained(fitted, conversations))
        (tmp_path / "saved.jinja").write_text(template.to_save[0], encoding="utf-8", newline="")
        later = choose_template(str(tmp_path / "saved.jinja"), TOKENIZER, datetime.date.today())
        assert found
        for row, at, before, own in found:
            prompt = generator.prompt_ids(TOKENIZER, later, Conversation(row.messages[:at], row.tools))
            assert TOKENIZER.decode(before) == TOKENIZER.decode(prompt) and before == prompt
            if "tool_calls" not in row.messages[at] and not name.startswith(WRAP_ANSWERS):
                text = "".join(generator.shown(TOKENIZER, prompt, own[:-1]))
                assert without_reasoning(text) == without_reasoning(row.messages[at]["content"])
                assert "Reason" in text or text.strip() == row.messages[at]["content"]
