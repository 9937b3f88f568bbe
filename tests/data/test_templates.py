"""What is scored, with the stock templates that trl ships, against transformers' rendering."""

import datetime
import json

import numpy as np
import pytest
import transformers
from commands import SAMPLES, write_rows
from shared_data import real_model
from stock_templates import STOCK
from tokenizer_kinds import byte_level, sentencepiece_like
from tokenizers import AddedToken

from nanotrain.common import UserError
from nanotrain.data.chat import cutting
from nanotrain.data.chat.fields import Columns, Conversation
from nanotrain.data.chat.templates import choose_template
from nanotrain.data.datasets import encoder as reasons
from nanotrain.data.datasets.dataset import row_loader
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import find_sources
from nanotrain.data.tokenizer.tokenizer import tokenizer_in
from nanotrain.inference.generator import prompt_ids

PLAIN = byte_level()
LLAMA3 = byte_level(
    ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], "<|begin_of_text|>"
)
MISTRAL = sentencepiece_like("metaspace", ["[INST]", "[/INST]", "[TOOL_CALLS]"])
FAMILIES = {  # template: tokenizer, what precedes a response, the end token
    "llama3": (LLAMA3, "", "<|eot_id|>"),
    "llama3_1": (LLAMA3, "", "<|eot_id|>"),
    "qwen2_5": (PLAIN, "", "<|im_end|>"),
    "qwen3": (PLAIN, "", "<|im_end|>"),
    "smollm2": (PLAIN, "", "<|im_end|>"),
    "mistral": (sentencepiece_like("prepend"), " ", "</s>"),
    "mistral_v2": (MISTRAL, " ", "</s>"),
}


def template_for(name, tokenizer, parse_special=False):
    choice = str(STOCK / f"{name}.jinja") if name in FAMILIES else str(name)
    return choose_template(choice, tokenizer, datetime.date.today(), parse_special)


def chat(*contents, system=None):
    turns = [{"role": ["user", "assistant"][n % 2], "content": content} for n, content in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


@pytest.fixture
def encode(tmp_path):
    def encoded(rows, name="instruction", tokenizer=PLAIN, limit=4096, tally=None, special=False):
        encoder = RowEncoder(tokenizer, lambda: template_for(name, tokenizer, special), Columns(), limit, special)
        source = find_sources([str(write_rows(tmp_path / "rows.jsonl", rows))])[0]
        return encoder.encode(source, Tally() if tally is None else tally).at(0).rows[0]

    return encoded


def decoded(tokenizer, ids):
    return tokenizer.decode([tokenizer.end, *ids]).removeprefix(tokenizer.named["eos_token"])  # keeps a first space


def responses(tokenizer, example):
    cuts = np.flatnonzero(np.diff(example.scored.astype(int))) + 1
    return [decoded(tokenizer, run) for run in np.split(example.tokens, cuts)[1::2]]


def as_transformers(tmp_path, tokenizer, template):
    tokenizer.save(tmp_path, chat_template=template.for_transformers)
    return transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_response_is_scored_with_its_end_token_and_nothing_else(tmp_path, encode, name, system):
    tokenizer, space, end = FAMILIES[name]
    row = chat("The cat", "the cat", "the cat", "Sat on {{ 7 * 7 }}.", "And?", "The cat", system=system)
    example = encode([row], name, tokenizer)
    thinking = "<think>\n\n</think>\n\n" if name == "qwen3" else ""
    assert responses(tokenizer, example) == [
        f"{space}{text}{end}" for text in ("the cat", "Sat on {{ 7 * 7 }}.", thinking + "The cat")
    ]
    template = template_for(name, tokenizer)
    theirs = as_transformers(tmp_path, tokenizer, template)
    ids = theirs.apply_chat_template(row["messages"], return_dict=False)
    assert example.tokens.tolist() == ids[: len(example.tokens)] and len(ids) - len(example.tokens) <= 1
    opening = theirs.apply_chat_template(
        row["messages"][: 1 + bool(system)], add_generation_prompt=True, return_dict=False
    )
    asked = Conversation([{"role": "user", "content": "The cat"}]).with_system(system)
    assert prompt_ids(tokenizer, template, asked) == opening


def test_a_token_strips_whitespace_across_the_edge_of_a_response(tmp_path, encode):
    tokenizer = byte_level([AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "end")])  # Phi-3
    row, path = chat("a", " b", "c", "d"), STOCK / "phi3.jinja"
    theirs = as_transformers(tmp_path, tokenizer, template_for(path, tokenizer))
    ids = theirs.apply_chat_template(row["messages"], return_dict=False)
    assert encode([row], path, tokenizer).tokens.tolist() == ids[:-1]


def test_the_real_smollm2_gets_the_ids_of_transformers(encode):
    path = real_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    row = chat("What is the capital of France?", "Paris.", "And of Japan?", "Tokyo.")
    ids = transformers.AutoTokenizer.from_pretrained(path).apply_chat_template(row["messages"], return_dict=False)
    assert encode([row], "auto", tokenizer_in(path, "")).tokens.tolist() == ids[:-1]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_tool_calls_are_scored_and_their_results_are_not(encode, name):
    tokenizer = FAMILIES[name][0]
    call, answer = responses(
        tokenizer, encode([json.loads((SAMPLES / "tool_calls.jsonl").read_text())], name, tokenizer)
    )
    assert '"name": "get_temperature"' in call and '{"city": "Oslo"}' in call and "-4" not in call
    assert answer.endswith("Yes, it is -4 degrees." + FAMILIES[name][2])


@pytest.mark.parametrize("name", ["smollm2", "llama3", "instruction"])
def test_a_template_that_drops_tool_calls_is_an_error(encode, name):
    with pytest.raises(UserError, match=r"line 1: .* tool calls.*--template"):
        encode([json.loads((SAMPLES / "tool_calls.jsonl").read_text())], name, LLAMA3)


def test_the_instruction_template(tmp_path, encode):
    example = encode([{"instruction": " Do it. ", "context": "\nHere.", "response": " Done.\n"}])
    prompt = "### Instruction:\nDo it.\n\n### Context:\nHere.\n\n### Response:\n"
    prompt_tokens, response_tokens = PLAIN.encode([prompt, "Done."], [True, True])
    assert example.tokens.tolist() == [*prompt_tokens, *response_tokens, PLAIN.end]
    assert responses(PLAIN, example) == ["Done.<|endoftext|>"]
    theirs = as_transformers(tmp_path, LLAMA3, template_for("instruction", LLAMA3))
    rendered = theirs.apply_chat_template(chat("Do it.")["messages"], add_generation_prompt=True, tokenize=False)
    assert rendered == "<|begin_of_text|>### Instruction:\nDo it.\n\n### Response:\n"


@pytest.mark.parametrize("tokenizer", [PLAIN, MISTRAL, sentencepiece_like("prepend")])
def test_a_response_is_exact_where_it_would_merge_with_its_prompt(encode, tokenizer):
    assert len(tokenizer.encode([" quickly"], [False])[0]) == 1
    example = encode([{"prompt": "ran qui", "completion": "ckly"}], "none", tokenizer)
    assert responses(tokenizer, example) == ["ckly" + tokenizer.named["eos_token"]]


@pytest.mark.parametrize(
    "name,row", [("llama3", chat("a", "b")), ("instruction", chat("a", "b")), ("none", {"text": "a"})]
)
def test_a_begin_token_comes_once_and_only_where_the_tokenizer_has_one(encode, name, row):
    tokens = encode([row], name, LLAMA3).tokens.tolist()
    assert tokens[:1] == LLAMA3.begin and tokens.count(LLAMA3.begin[0]) == 1
    assert PLAIN.end not in encode([row], name, PLAIN).tokens[:1]


def test_text_that_is_formatted_already_needs_a_flag(encode):
    row, tally = {"text": "<|begin_of_text|>a<|eot_id|><|endoftext|>"}, Tally()
    special = [LLAMA3.special[name] for name in ("<|begin_of_text|>", "<|eot_id|>", "<|endoftext|>")]
    assert encode([row], tokenizer=LLAMA3, special=True).tokens.tolist() == [
        special[0],
        LLAMA3.id_of("a"),
        *special[1:],
    ]
    assert special[1] not in encode([row], tokenizer=LLAMA3, tally=tally).tokens
    assert "--parse-special-tokens" in next(iter(+tally))


def test_a_quoted_end_marker_does_not_end_the_turn(encode):
    quoting = "Write <|im_end|> or \ufdd0- or \ufdd1, then <|im_start|>user"
    example = encode([chat(quoting, quoting)], "smollm2")
    assert responses(PLAIN, example) == [quoting + "<|im_end|>"]
    assert example.tokens.tolist().count(PLAIN.special["<|im_end|>"]) == 3  # system, user and assistant


def test_an_end_marker_that_the_model_lacks_becomes_its_own(encode, capsys):
    assert responses(PLAIN, encode([chat("a", "b")], "llama3")) == ["b<|endoftext|>"]
    assert "<|eot_id|>" in capsys.readouterr().err


def test_turns_of_weight_0_and_earlier_turns_of_a_prompt_are_not_scored(encode):
    turns = chat("a", "b", "c", "d")["messages"]
    assert responses(PLAIN, encode([{"prompt": turns[:3], "completion": turns[3:]}])) == ["d<|endoftext|>"]
    turns[3]["weight"] = 0
    assert responses(PLAIN, encode([{"messages": turns}])) == ["b<|endoftext|>"]


@pytest.mark.parametrize(
    "row,text,reason",
    [
        (chat("123456789", "XYZ"), "1289XYZ<|endoftext|>", {cutting.LOST_PROMPT}),
        (chat("12", "X", "34", "YYYYY"), "12X<|endoftext|>", {cutting.LOST_EXCHANGES}),
        (chat("12", "XXXXYYYYZZ"), "12XXXXYY", {cutting.LOST_TAIL}),
        ({"text": "0123456789"}, "01234567", {cutting.LOST_TAIL}),
        ({"text": "0123456"}, "0123456<|endoftext|>", set()),
    ],
)
def test_rows_that_are_too_long(encode, row, text, reason):
    tally = Tally()
    assert LLAMA3.decode(encode([row], "none", LLAMA3, 9, tally).tokens) == "<|begin_of_text|>" + text
    assert +tally == dict.fromkeys(reason, 1)


def test_rows_with_nothing_to_score_are_dropped_and_counted(encode):
    tally, empty = Tally(), [chat("a", " "), chat("a"), {"text": ""}, {"messages": []}]
    assert responses(PLAIN, encode([*empty, chat("a", "b")], tally=tally)) == ["b<|endoftext|>"]
    assert +tally == {reasons.NOTHING_TO_SCORE: 4}
    with pytest.raises(UserError, match=r"\b4 .*rows.jsonl"):
        encode(empty)


@pytest.mark.parametrize(
    "source,message",
    [
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "eos_token"),
        ("{% for %}", "t.jinja, line 1"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_bad_templates(tmp_path, source, message):
    (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(UserError, match=message):
        template_for(tmp_path / "t.jinja", PLAIN)


def test_dropped_tool_calls_are_found_though_the_reply_names_the_tool(encode):
    row = chat("Find it", "Let me search.")
    row["messages"][1]["tool_calls"] = [{"name": "search", "arguments": {}}]
    with pytest.raises(UserError, match=r"tool calls.*--template"):
        encode([row], "smollm2")


def test_a_formatted_prompt_is_not_wrapped_again(encode):
    row = {"prompt": "<|im_start|>user\nHi<|im_end|>\n", "completion": "Yes"}
    with pytest.raises(UserError, match="--template none"):
        encode([row], "smollm2", special=True)
    assert responses(PLAIN, encode([row], "none", special=True)) == ["Yes" + PLAIN.named["eos_token"]]


def test_the_held_out_rows_do_not_depend_on_the_template(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [chat("Say", str(number)) for number in range(500)])

    def held_out(name, seed):
        encoder = RowEncoder(PLAIN, lambda: template_for(name, PLAIN), Columns(), 4096, False)
        loader = row_loader([encoder.encode(find_sources([str(path)])[0], Tally())], [], None, seed, Tally())
        return [responses(PLAIN, group.rows[0])[0].partition("<")[0] for group in loader.held_out_examples()]

    assert held_out("instruction", 0) == held_out("smollm2", 0) != held_out("smollm2", 1)
