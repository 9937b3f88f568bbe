"""No text of the user's is lost in a template: reasoning, system messages, tools and their own template."""

import datetime
import json
import shutil

import pytest
import transformers
from commands import run, write_rows
from stock_templates import SOURCES, STOCK, tokenizer_for_all
from tokenizer_kinds import byte_level

from nanotrain.common import UserError
from nanotrain.data.chat import templates
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.read.row import Tally
from nanotrain.data.tokenizer.tokenizer import TOOL_TEMPLATE_FILE, tokenizer_in

ALL = tokenizer_for_all()
BLOCK = "<think>\nTwo and two.\n</think>\n\n"
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds numbers"}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}


def user(content="Sum?"):
    return {"role": "user", "content": content}


def assistant(content="Four.", **more):
    return {"role": "assistant", "content": content, **more}


def template_for(name, tokenizer=ALL):
    choice = STOCK / f"{name}.jinja" if name in SOURCES else name
    return templates.choose_template(str(choice), tokenizer, datetime.date.today())


def written(tmp_path, source):
    (tmp_path / "own.jinja").write_text(source)
    return template_for(tmp_path / "own.jinja")


def texts(template, messages, tools=None, tally=None):
    """Prompts and responses by turns."""
    spans = template.spans(Conversation(messages, tools), Tally() if tally is None else tally)
    decode = template.tokenizer.decode
    return ["".join(part if isinstance(part, str) else decode([part]) for part in span.parts) for span in spans]


@pytest.mark.parametrize("turn", [assistant(reasoning_content="Two and two."), assistant(BLOCK + "Four.")])
@pytest.mark.parametrize(
    "name,response,has_place",
    [
        ("smollm2", BLOCK + "Four.<|im_end|>", False),
        ("instruction", BLOCK + "Four.<|endoftext|>", False),
        ("none", BLOCK + "Four.<|endoftext|>", False),
        ("qwen3", BLOCK + "Four.<|im_end|>", True),
        ("qwen3_8", "Two and two.\n</think>\n\nFour.<|im_end|>", True),
        ("deepseek_r1_distill", "Two and two.\n</think>\n\nFour." + DEEPSEEK_END, False),
        ("deepseekv4_1_flash", "Two and two.</think>Four." + DEEPSEEK_END, True),
    ],
)
def test_reasoning_is_learned_from_a_field_and_from_tags(name, response, has_place, turn):
    tally = Tally()
    assert texts(template_for(name), [user(), turn], tally=tally)[1] == response
    assert +tally == ({templates.INLINED_REASONING: 1} if "reasoning_content" in turn and not has_place else {})


@pytest.mark.parametrize("key", ["thinking", "reasoning"])
def test_reasoning_goes_under_the_key_that_the_template_reads(tmp_path, key):
    template = written(
        tmp_path, f"{{% for m in messages %}}{{{{ m.{key} }}}}{{{{ m.content + eos_token }}}}{{% endfor %}}"
    )
    assert texts(template, [user(), assistant(reasoning_content="So: ")])[1] == "So: Four.<|endoftext|>"


@pytest.mark.parametrize("name,end", [("qwen3", "<|im_end|>"), ("deepseek_r1_distill", DEEPSEEK_END)])
def test_earlier_reasoning_that_a_template_drops_is_counted(name, end):
    tally = Tally()
    turns = [user(), assistant("One.", reasoning_content="Early."), user(), assistant(reasoning_content="Two and two.")]
    found = texts(template_for(name), turns, tally=tally)
    assert found[1] == "One." + end and found[3].endswith("Two and two.\n</think>\n\nFour." + end)
    assert "Early" not in "".join(found) and tally[templates.DROPPED_REASONING] == 1


@pytest.mark.parametrize("later", [[user()], [user(), assistant("Later.", weight=0)]])
def test_unscored_turns_at_the_end_do_not_cost_the_reasoning(later):
    assert texts(template_for("qwen3"), [user(), assistant(BLOCK + "Four."), *later])[1] == BLOCK + "Four.<|im_end|>"


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill_v2"])
@pytest.mark.parametrize(
    "content", ["Close it with </think> at the end.", "First <think>a</think> then b", BLOCK + "a<think>b</think>c"]
)
def test_a_response_is_not_cut_at_a_tag_inside_it(name, content):
    assert content in texts(template_for(name), [user(), assistant(content)])[1]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill_v2"])
def test_a_block_without_its_opening_tag_is_reasoning(name):
    assert texts(template_for(name), [user(), assistant("Two and two.\n</think>\n\nFour.")])[1].startswith(
        BLOCK + "Four."
    )


def test_reasoning_in_both_places_is_written_once():
    turn = assistant(BLOCK + "Four.", reasoning_content="Two and two.")
    for name in ("qwen3", "smollm2"):
        assert texts(template_for(name), [user(), turn])[1] == BLOCK + "Four.<|im_end|>"


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_the_tags_of_a_block_are_special_tokens_where_the_model_has_them(name):
    tokenizer = byte_level(["<think>", "</think>"])
    conversation = Conversation([user(), assistant(BLOCK + "Write </think>.")])
    opening, closing, end = (tokenizer.special[token] for token in ("<think>", "</think>", "<|im_end|>"))
    response = template_for(name, tokenizer).spans(conversation, Tally())[1]
    assert response.parts == [opening, "\nTwo and two.\n", closing, "\n\nWrite </think>.", end]


@pytest.mark.parametrize(
    "name,stops",
    [
        ("olmo3_instruct", ["<|endoftext|>", "<|im_end|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"]),
        ("inkling", ["<|content_model_end_sampling|>"]),
    ],
)
def test_generation_stops_at_every_token_that_ends_a_response(name, stops):
    assert template_for(name).stops == [ALL.special[token] for token in stops]


@pytest.mark.parametrize(
    "content,messages,problem",
    [
        ("m.content if m.role != 'system'", [{"role": "system", "content": "Sum"}, user()], "system.* turn 1"),
        ("m.content if m.role != 'tool'", [user(), {"role": "tool", "content": "Sum"}], "tool.* turn 2"),
        ("m.content if loop.revindex < 5", [user(), assistant(), user(), assistant(), user()], "user.* turn 1"),
        ("m.content | replace('Four', '4')", [user()], "'Four.'"),
    ],
)
def test_text_that_a_template_drops_is_an_error(tmp_path, content, messages, problem):
    template = written(tmp_path, "{% for m in messages %}{{ " + content + " }}{{ eos_token }}{% endfor %}")
    with pytest.raises(UserError, match=f"{problem}.*--template"):
        texts(template, [*messages, assistant()])


def test_a_prompt_that_the_template_edits_in_use_too_is_only_counted(tmp_path):
    source = "{% for m in messages %}{{ m.content | replace('/no_think', '') + eos_token }}{% endfor %}"
    tally = Tally()
    assert texts(written(tmp_path, source), [user("Sum?/no_think"), assistant()], tally=tally)[0] == "Sum?<|endoftext|>"
    assert +tally == {templates.CHANGED_PROMPT: 1}


def test_a_system_message_that_shows_only_in_a_prompt_is_kept(tmp_path):
    template = written(
        tmp_path,
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
        "{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}",
    )
    turns = [{"role": "system", "content": "Be brief."}, user("Hi"), assistant("Hello."), user(), assistant()]
    found = texts(template, turns)
    assert found[::2] == ["[INST]Hi[/INST]", "[INST]Be brief.\n\nSum?[/INST]"]
    assert texts(template, [*turns, user("Unanswered")]) == found
    assert template.prompt(Conversation(turns[:-1])) == ALL.split_special("".join(found[:-1]))


def test_tools_must_reach_the_prompt_through_the_template_or_the_system_message():
    with pytest.raises(UserError, match=r"--template.* tools"):
        texts(template_for("smollm2"), [user("add"), assistant()], TOOLS)
    system = {"role": "system", "content": f"Tools: {json.dumps(TOOLS)}"}
    assert texts(template_for("smollm2"), [system, user(), assistant()], TOOLS)[1] == "Four.<|im_end|>"


def test_a_tool_call_without_an_end_token_is_an_error():
    template = template_for("gptoss", byte_level(["<|start|>", "<|end|>", "<|return|>"]))
    with pytest.raises(UserError, match=r"tool call.* end token.*--template"):
        texts(template, [user(), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "4"}, assistant()])


TOOL_USE = "{% for tool in tools %}{{ tool.function.description }}{% endfor %}" + SOURCES["qwen2_5"]


@pytest.mark.parametrize("form", ["list", "files"])
def test_rows_with_tools_get_the_tool_use_template_which_is_saved(tmp_path, form):
    byte_level().save(tmp_path)
    if form == "list":
        named = [{"name": "default", "template": SOURCES["smollm2"]}, {"name": "tool_use", "template": TOOL_USE}]
        config = json.loads((tmp_path / "tokenizer_config.json").read_text())
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": named}))
    else:
        (tmp_path / "chat_template.jinja").write_text(SOURCES["smollm2"])
        (tmp_path / TOOL_TEMPLATE_FILE).parent.mkdir()
        (tmp_path / TOOL_TEMPLATE_FILE).write_text(TOOL_USE)
    tokenizer = tokenizer_in(tmp_path, "it")
    template = template_for("auto", tokenizer)
    (saved := tmp_path / "saved").mkdir()
    tokenizer.save(saved, None, *template.to_save)
    for messages, tools in [([user(), assistant()], None), ([user(), assistant("", tool_calls=[CALL])], TOOLS)]:
        for folder in (tmp_path, saved):
            theirs = transformers.AutoTokenizer.from_pretrained(folder)
            expected = theirs.apply_chat_template(messages, tools, tokenize=False)
            assert "".join(texts(template, messages, tools)) + "\n" == expected
    assert tokenizer_in(saved, "it").templates == (SOURCES["smollm2"], TOOL_USE)
    assert template.prompt(Conversation([user()], TOOLS))[0] == "Adds numbers"

    tokenizer.save(saved, None, *template_for("instruction", tokenizer).to_save)
    assert tokenizer_in(saved, "it").tool_template is None


def test_a_run_saves_the_tool_use_template_with_its_result(tmp_path, base_model):
    model = shutil.copytree(base_model, tmp_path / "model")
    tokenizer_in(model, "it").save(model, None, SOURCES["smollm2"], SOURCES["qwen2_5"])
    row = {"messages": [user(), assistant("", tool_calls=[CALL])], "tools": TOOLS}
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))
    data = write_rows(tmp_path / "rows.jsonl", [row])
    run("finetune", "--lora", "--model", model, "--data", data, "--epochs", 1, "--out", tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out" / "final")
    assert theirs.chat_template == {"default": SOURCES["smollm2"], "tool_use": SOURCES["qwen2_5"]}
