"""Makes llama.cpp turn a conversation into the ids that the model was trained with.

It puts its space in front of every run of text between special tokens, or of none, and its begin token in front of
every prompt, or of none. So we try each setting on some conversations, and take the first that gives our ids.
"""

import contextlib
import datetime
from typing import NamedTuple

from nanotrain.common import UserError, console
from nanotrain.data import Template, Tokenizer
from nanotrain.data.chat.fields import Conversation, Message
from nanotrain.data.tokenizer.jinja import compile_template, with_thinking
from nanotrain.formats.hf.pretrained import Pretrained

_ROLES = (("user",), ("system", "user"), ("user", "assistant", "user"))
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")  # of Phi 3's special tokens


class Prompting(NamedTuple):
    chat_template: str | None
    adds_space: bool
    adds_begin: bool


def trained_template(start: Pretrained) -> Template | None:
    """None for a model that continues plain text."""
    if not start.tokenizer.chat_template or start.notes.template == "none":
        return None
    try:
        return start.template("auto")
    except UserError as error:
        console.say(f"warning: llama.cpp gets the chat template unchecked, because {error}")
        return None


def strips_as_phi3(tokenizer: Tokenizer) -> bool:
    """Whether added tokens swallow the white space after them. llama.cpp can do that only for such a vocabulary."""
    has_tokens = all(tokenizer.id_of(name) is not None for name in (*_KEEP_SPACES, "</s>"))
    return has_tokens and any(token["rstrip"] for token in tokenizer.definition["added_tokens"])


def _our_ids(template: Template, messages: list[Message]) -> list[int]:
    (runs,) = template.tokenizer.encode_parts([template.prompt(Conversation(messages))], [True])
    return template.begin + [id_ for run in runs for id_ in run]


def their_text(prompting: Prompting, tokenizer: Tokenizer, messages: list[Message]) -> str:
    jinja = compile_template(prompting.chat_template or "", tokenizer.origin, datetime.date.today())
    variables = {"bos_token": "", **tokenizer.named, "tools": None, "documents": None}
    return jinja.render(messages=messages, add_generation_prompt=True, **variables)


def _their_ids(prompting: Prompting, tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    text = their_text(prompting, tokenizer, messages)
    ids, strips, previous = [], strips_as_phi3(tokenizer), _KEEP_SPACES[0]
    for part in filter(None, tokenizer.special_pattern.split(text)):
        if part in tokenizer.special:
            ids.append(tokenizer.special[part])
            previous = part
        elif part := part.lstrip() if strips and previous not in _KEEP_SPACES else part:
            ids += tokenizer.encode([" " * prompting.adds_space + part], [False])[0]
    begin = tokenizer.begin[:1] if prompting.adds_begin else []
    return ids if ids[: len(begin)] == begin else begin + ids


def choose(tokenizer: Tokenizer, template: Template | None, has_prefix_space: bool, is_trained_here: bool) -> Prompting:
    if not template:
        if has_prefix_space and not tokenizer.opens_after_special:
            console.say(
                "warning: plain text gets the right ids, but llama.cpp adds a space after a special token, and "
                f"the tokenizer of {tokenizer.origin} does not. Send a prompt that holds one as token ids."
            )
        return Prompting(tokenizer.chat_template, has_prefix_space, bool(tokenizer.begin))

    trials = []
    for roles in _ROLES:
        messages = [{"role": role, "content": f"The {role} speaks."} for role in roles]
        with contextlib.suppress(UserError):  # some templates take no system message
            trials.append((messages, _our_ids(template, messages)))
    adds_begin = bool(tokenizer.begin) and all(ids[0] == tokenizer.begin[0] for _, ids in trials)
    source = template.for_transformers or ""
    if is_trained_here and template.thinks is not None:  # llama.cpp would switch it on
        source = with_thinking(source, template.thinks)
    candidates = [Prompting(source, has_prefix_space, adds_begin)]
    if has_prefix_space:
        own = template.source if source.endswith(template.source) else source
        with_space = source.removesuffix(own) + "{{- ' ' }}" + own
        candidates += [Prompting(source, False, adds_begin), Prompting(with_space, False, adds_begin)]
    for prompting in candidates:
        if all(_their_ids(prompting, tokenizer, messages) == ids for messages, ids in trials):
            if prompting.adds_space != has_prefix_space:
                console.note("the template writes its own spaces, so start a prompt that bypasses it with a space")
            return prompting
    raise UserError(
        f"llama.cpp cannot put the spaces around the special tokens of {template.origin} where the tokenizer puts "
        "them, so prompts would get other ids than in training. Export a folder instead, or fine-tune with "
        "--template instruction."
    )
