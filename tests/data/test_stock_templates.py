"""Every chat template that TRL ships gives transformers' tokens and assistant mask, or a refusal that is listed here.
And a response is trained after just the prompt that later commands send."""

import datetime
import fnmatch
import itertools
import json

import pytest
import transformers
from stock_templates import SOURCES, STOCK, tokenizer_for_all

from nanotrain.common import UserError
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.templates import INLINED_REASONING, choose_template
from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.data.read.row import Tally
from nanotrain.inference import generator

TOKENIZER = tokenizer_for_all()
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks outside", "parameters": PARAMETERS}}
]
SYSTEM = {"role": "system", "content": "Input 0"}


def user(n):
    return {"role": "user", "content": f"Input {n}"}


def answer(n, reasons=False):
    return {"role": "assistant", "content": f"Answer {n}"} | ({"reasoning_content": f"Reason {n}"} if reasons else {})


def call_and_result(n, reasons=False):
    function = {"name": "weather", "arguments": {"city": f"Answer {n}"}}
    call = {"id": f"call0000{n}", "type": "function", "function": function}
    result = {"role": "tool", "content": f"Input {n + 1}", "tool_call_id": call["id"]}
    return [answer(n, reasons) | {"content": "", "tool_calls": [call]}, result]


CONVERSATIONS = {
    "one turn": Conversation([user(1), answer(2)]),
    "two turns": Conversation([user(1), answer(2), user(3), answer(4)]),
    "system": Conversation([SYSTEM, user(1), answer(2), user(3), answer(4)]),
    "reasoning": Conversation([user(1), answer(2, True), user(3), answer(4, True)]),
    "calls": Conversation([user(1), *call_and_result(2), answer(4)]),
    "tools": Conversation([user(1), *call_and_result(2), answer(4)], TOOLS),
    "agent": Conversation(
        [user(1), *call_and_result(2, True), answer(4, True), user(5), *call_and_result(6, True), answer(8, True)],
        TOOLS,
    ),
}

WITH_CALLS = ["calls", "tools", "agent"]
REFUSED = [  # a word of the cause, the conversations, and the templates with their training twins
    ("rejects", ["system"], "gemma mistral_v3"),
    ("rejects", WITH_CALLS, "cohere* gemma gemma3 llava_next mistral mistral_v[23]"),
    (
        "drop.* tool calls",
        WITH_CALLS,
        "deepseek_r1* deepseekv3_v3 idefics* lfm2 lfm2_v3 llama3 llama3_1_v2 olmo3_think* phi* qwen2 qwen2_base "
        "qwen2_5_vl smol* tinyllama",
    ),
    ("drop.* reasoning", ["agent"], "deepseekv3 llama3_[12] mistral_7b_v0_3 mistral_nemo"),
    ("drop.* tools", ["tools", "agent"], "deepseekv3*"),
]
SYSTEM_ONLY_IN_A_PROMPT = "mistral_7b_v0_3 mistral_nemo"  # before the last question, while no response follows
TAKES_PARTS = "idefics* llava_next smolvlm"
TAKES_JSON_ARGUMENTS = "deepseekv3 deepseekv3_v[2456]"
ASKS_OTHERWISE = (
    "deepseek_r1_distill deepseekv3 diffusion_gemma gemma4_v[6-9] gemma4_v10 glm4_7 glm5 lfm2_2_5_v[35] nemotron_3* "
    "olmo3_think* qwen3_5_think qwen3_[68]* qwen3_thinking_2507"
)
MASK_LACKS_REASONING = "laguna laguna_v2 minicpmv4_7 qwen3_5_nothink"


def is_among(name, patterns):
    return any(fnmatch.fnmatch(name.removesuffix("_training"), pattern) for pattern in patterns.split())


def never_ends(name):
    """Nothing follows its last response."""
    return name.startswith("glm") and not name.endswith("_training")


@pytest.fixture(scope="module", params=SOURCES)
def name(request):
    """The tests of one template follow each other, so that it is compiled once."""
    return request.param


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    TOKENIZER.save(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def tokens_and_mask(spans):
    encoded = TOKENIZER.encode_parts([[part for span in spans for part in span.parts]], [True])[0]
    flags = [span.scored for span in spans for _ in span.parts]
    return list(itertools.chain(*encoded)), [int(flag) for flag, ids in zip(flags, encoded, strict=True) for _ in ids]


def as_a_user_of_transformers_writes(name, messages, inlined):
    messages = json.loads(json.dumps(messages))
    for index, message in enumerate(messages):
        if index in inlined:
            message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
        if is_among(name, TAKES_PARTS):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if is_among(name, TAKES_JSON_ARGUMENTS) and not name.endswith("_training"):
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    if is_among(name, SYSTEM_ONLY_IN_A_PROMPT) and messages[0]["role"] == "system":
        system = messages.pop(0)["content"]
        messages[-2]["content"] = f"{system}\n\n{messages[-2]['content']}"
    return messages


def check(theirs, name, template, conversation):
    tally = Tally()
    tokens, mask = tokens_and_mask(template.spans(conversation, tally))
    scored = TOKENIZER.decode(list(itertools.compress(tokens, mask)))
    unscored = TOKENIZER.decode([token for token, flag in zip(tokens, mask, strict=True) if not flag])
    given, last = json.dumps(conversation.messages), conversation.messages[-1]
    assert scored.count("Answer ") == given.count("Answer ") and last.get("reasoning_content", "") in scored
    assert unscored.count("Input ") == given.count("Input ") and "Reason " not in unscored
    assert tokens[-1] == template.end

    def apply(source, messages):
        found = theirs.apply_chat_template(
            messages, conversation.tools, chat_template=source, return_dict=True, return_assistant_tokens_mask=True
        )
        return found["input_ids"][: len(tokens)], found["assistant_masks"][: len(tokens)]

    # Reasoning is written inline only where transformers would lose it.
    inlined = []
    if tally[INLINED_REASONING]:
        text = theirs.decode(apply(SOURCES[name], as_a_user_of_transformers_writes(name, conversation.messages, []))[0])
        reasons = {index: message.get("reasoning_content", "") for index, message in enumerate(conversation.messages)}
        inlined = [index for index, reason in reasons.items() if reason in scored and reason not in text]
    messages = as_a_user_of_transformers_writes(name, conversation.messages, inlined)
    expected, marks = apply(SOURCES[name], messages)
    twin_tokens, twin_marks = apply(SOURCES.get(f"{name}_training", SOURCES[name]), messages)
    if inlined and name.startswith("deepseek"):  # it strips the block, and its twin keeps it
        expected = twin_tokens
    marks = twin_marks if twin_tokens == tokens else marks
    for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
        options = {"chat_template": SOURCES[name], "add_generation_prompt": True, "return_dict": False}
        prompt = theirs.apply_chat_template(messages[:index], conversation.tools, **options)
        is_alone = sum(message["role"] == "assistant" for message in messages) == 1
        assert not is_alone or tokens[: len(prompt)] == prompt
        is_scored_from_there = not any(marks) or marks[len(prompt) - 1 : len(prompt) + 1] == [0, 1]
        if is_among(name, ASKS_OTHERWISE) and not (expected[: len(prompt)] == prompt and is_scored_from_there):
            return  # transformers would train after another prompt than it sends; see the last test
    assert tokens == expected
    if any(marks) and not ("Reason " in scored and is_among(name, MASK_LACKS_REASONING)):
        # Whitespace beside a response may differ: no model writes the newline that follows its end token.
        differing = [index for index in range(len(tokens)) if mask[index] != marks[index]]
        after_the_end = [i for i in differing if mask[i - 1] and TOKENIZER.decode([tokens[i]]) == "\n"]
        first_space = [i for i in differing if not mask[i - 1] and TOKENIZER.decode([tokens[i]]) == " "]
        assert differing == after_the_end + (first_space if name == "mistral_v2" else [])


@pytest.mark.one_in(3)
def test_tokens_and_scored_spans_are_those_of_transformers(theirs, name):
    def chosen():
        return choose_template(str(STOCK / f"{name}.jinja"), TOKENIZER, datetime.date.today())

    if never_ends(name):
        with pytest.raises(UserError, match=r"eos_token.*--template"):
            chosen()
        return
    template = chosen()
    for kind, conversation in CONVERSATIONS.items():
        if causes := [cause for cause, kinds, names in REFUSED if kind in kinds and is_among(name, names)]:
            with pytest.raises(UserError, match=f"{causes[0]}.*--template"):
                template.spans(conversation, Tally())
        else:
            check(theirs, name, template, conversation)


@pytest.mark.parametrize("family", ["gemma3", "gptoss", "llama3_1", "mistral", "phi3", "qwen2_5", "qwen3"])
def test_prompts_that_were_cut_to_nothing_leave_the_responses_as_they_are(family):
    template = choose_template(str(STOCK / f"{family}.jinja"), TOKENIZER, datetime.date.today())
    whole = CONVERSATIONS["system"]
    cut = Conversation([m if m["role"] == "assistant" else m | {"content": ""} for m in whole.messages])
    tally = Tally()
    assert template.spans(cut, tally)[1::2] == template.spans(whole, Tally())[1::2]
    assert not tally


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
        except UserError:  # these are in REFUSED
            continue
        found = []
        for row, tokens, mask in rows:
            turns = [at for at, m in enumerate(row.messages) if m["role"] == "assistant" and m.get("weight") != 0]
            runs = [list(run) for flag, run in itertools.groupby(range(len(mask)), mask.__getitem__) if flag]
            found += [(row, at, tokens[: r[0]], tokens[r[0] : r[-1] + 1]) for at, r in zip(turns, runs, strict=True)]
        wanted = [at for at, m in enumerate(conversation.messages) if m["role"] == "assistant" and "weight" not in m]
        assert sorted(at for _, at, _, _ in found) == wanted
        yield from found


@pytest.mark.one_in(2)
def test_the_trained_prompt_is_the_one_that_is_sent(tmp_path, name):
    if never_ends(name):
        return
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
