"""A tokenizer and its template in llama.cpp's terms, so that it gives the ids that the model was trained with.

llama.cpp knows ways of splitting text only by name, so ours must be one of them.
"""

import contextlib
import datetime
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import tokenizers
from gguf import TokenType

from nanotrain.common import UserError, console
from nanotrain.data import Template, Tokenizer
from nanotrain.data.chat.fields import Conversation, Message
from nanotrain.data.tokenizer import jinja
from nanotrain.data.tokenizer.bpe import QWEN_SPLIT
from nanotrain.data.tokenizer.jinja import compile_template, with_thinking
from nanotrain.formats.hf.pretrained import Pretrained

_ROLES = (("user",), ("system", "user"), ("user", "assistant", "user"))
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")  # of Phi 3's special tokens


class Prompting(NamedTuple):
    chat_template: str | None
    adds_space: bool
    adds_begin: bool


def _trained_template(start: Pretrained) -> Template | None:
    """None for a model that continues plain text."""
    if not start.tokenizer.chat_template or start.info.template == "none":
        return None
    try:
        return start.template("auto")
    except UserError as error:
        console.say(f"warning: llama.cpp gets the chat template unchecked, because {error}")
        return None


def _strips_as_phi3(tokenizer: Tokenizer) -> bool:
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
    ids, strips, previous = [], _strips_as_phi3(tokenizer), _KEEP_SPACES[0]
    for part in filter(None, tokenizer.special_pattern.split(text)):
        if part in tokenizer.special:
            ids.append(tokenizer.special[part])
            previous = part
        elif part := part.lstrip() if strips and previous not in _KEEP_SPACES else part:
            ids += tokenizer.encode([" " * prompting.adds_space + part], [False])[0]
    begin = tokenizer.begin[:1] if prompting.adds_begin else []
    return ids if ids[: len(begin)] == begin else begin + ids


def _prompting(
    tokenizer: Tokenizer, template: Template | None, has_prefix_space: bool, is_trained_here: bool
) -> Prompting:
    """llama.cpp puts its space in front of every run of text between special tokens, or of none, and its begin token in
    front of every prompt, or of none. So we try each setting on some conversations, and take the first that fits."""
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


QWEN3_5_SPLIT = QWEN_SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_LLAMA3_SPLIT = QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def _cased_split(suffix: str, digits: str) -> str:
    """Begins a new word at a capital."""
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{lead}{upper}*{lower}+{suffix}|{lead}{upper}+{lower}*{suffix}"
    return words + rf"|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_SPLITS = {
    (QWEN_SPLIT,): "qwen2",
    (QWEN3_5_SPLIT,): "qwen35",
    (_LLAMA3_SPLIT,): "llama-bpe",
    (_cased_split("", r"\p{N}"),): "tekken",
    (_cased_split("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),): "gpt-4o",
    ("each digit", "gpt-2"): "smollm",
    ("gpt-2",): "gpt-2",
}
_SPLIT_AT_SPACES = ("Split", {"String": " "})
_IGNORE_MERGES = ("llama-bpe", "tekken")  # under these names, a word that is in the vocabulary is one token
# GGUF has no list of end tokens. llama.cpp stops at the token under each of these keys, and at these names.
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ENDS_BY_NAME = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        for step in part.get("pretokenizers") or part.get("normalizers") or ():
            yield from _steps(step)
    elif part:
        yield part


def _splits(step: dict[str, Any]) -> list[str]:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return ["gpt-2"] * step["use_regex"]
    # Keeping only the matches is the same as isolating them, as the known patterns match all text.
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return [step["pattern"].get("Regex", "")]
    return ["each digit" if step["type"] == "Digits" and step["individual_digits"] else step["type"]]


def _split_name(splitting: list[dict[str, Any]], model: dict[str, Any]) -> str | None:
    name = _SPLITS.get(tuple(split for step in splitting for split in _splits(step)))
    return "dbrx" if name == "llama-bpe" and not model.get("ignore_merges") else name


def _word_beyond_merges(definition: dict[str, Any]) -> str | None:
    """One whose ids depend on ignore_merges."""
    model = definition["model"] | {"ignore_merges": False}
    merging = tokenizers.Tokenizer.from_str(json.dumps(definition | {"model": model}))
    added, bpe = {token["content"] for token in definition["added_tokens"]}, merging.model
    for token, id_ in model["vocab"].items():
        if token not in added and len(bpe.tokenize(token)) > 1:
            word = merging.decode([id_])
            if [piece for piece, _ in merging.pre_tokenizer.pre_tokenize_str(word)] == [token]:
                return str(word)
    return None


def _end_tokens(start: Pretrained, template: Template | None) -> dict[str, int]:
    """By their keys. Templates print the first as eos_token, and llama.cpp closes a turn with the second."""
    tokenizer = start.tokenizer
    declared = [tokenizer.end, template.end if template else tokenizer.end, *start.end_tokens]
    ends = [id_ for id_ in dict.fromkeys(declared) if 0 <= id_ < start.spec.config.vocab_size]
    known = {tokenizer.id_of(name) for name in _ENDS_BY_NAME}
    keyed = ends[:2] + [id_ for id_ in ends[2:] if id_ not in known]
    if len(keyed) > len(_END_KEYS):
        raise UserError(
            f"{start.name} has {len(ends)} end tokens, and llama.cpp would not stop at {keyed[len(_END_KEYS) :]}. "
            f"Leave {len(_END_KEYS)} under eos_token_id in generation_config.json and config.json, or export a folder."
        )
    return dict(zip(_END_KEYS, keyed, strict=False))


class Vocabulary:
    def __init__(self, start: Pretrained) -> None:
        tokenizer = start.tokenizer
        self.tokenizer, model = tokenizer, tokenizer.definition["model"]
        splitting = list(_steps(tokenizer.definition["pre_tokenizer"]))
        normalizing = list(_steps(tokenizer.definition["normalizer"]))
        replaces_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"} in normalizing
        if replaces_spaces:  # so Gemma's split finds none
            splitting = [step for step in splitting if (step["type"], step.get("pattern")) != _SPLIT_AT_SPACES]
        kinds = {step["type"] for step in splitting + normalizing}
        self.merges = [m.split(" ") if isinstance(m, str) else m for m in model.get("merges", ())]
        self.split = _split_name(splitting, model)
        schemes = {step.get("prepend_scheme", "never") for step in splitting}
        has_prefix_space = "Prepend" in kinds or bool(schemes - {"never"})
        is_byte_level = self.split and "ByteLevel" in kinds and {step["type"] for step in normalizing} <= {"NFC"}
        is_sentencepiece = model.get("byte_fallback") and kinds and kinds <= {"Prepend", "Replace", "Metaspace"}
        if model["type"] != "BPE" or not (is_byte_level or is_sentencepiece):
            raise UserError(
                f"llama.cpp has no name for the way in which the tokenizer of {tokenizer.origin} splits text "
                f"({json.dumps(splitting + normalizing):.200}), so it would give other ids. Export a folder instead."
            )
        if "NFC" in kinds:
            console.note("llama.cpp does not join accents to their letters, so give it text in Unicode's usual NFC")
        if self.split in ("tekken", "gpt-4o"):
            console.note("llama.cpp splits words at ASCII capitals only, and at combining marks, so those can differ")
        differs = self.split and bool(model.get("ignore_merges")) != (self.split in _IGNORE_MERGES)
        if differs and (word := _word_beyond_merges(tokenizer.definition)):
            raise UserError(
                f"llama.cpp cannot follow the ignore_merges of {tokenizer.origin}, so words such as {word!a} would get "
                "other ids. Export a folder instead."
            )
        template = _trained_template(start)
        self.system = start.info.system
        self.prompting = _prompting(tokenizer, template, has_prefix_space, bool(start.info.template))
        if template and start.spec.model_type == "gemma4_text":  # Ollama's renderer writes it, as the template does
            self.prompting = self.prompting._replace(adds_begin=False)
        self.end_tokens, self.has_template = _end_tokens(start, template), bool(template)
        self.is_for_chats = bool(tokenizer.chat_template) and start.info.template != "none"
        self.stops = start.stop_tokens(template)

    def model_name(self, name: str) -> str:
        """llama.cpp takes the tokenizer for Phi 3's if the model's name says so, and then fails on most others."""
        other = re.sub("(?i)(phi)-?3", r"\1_3", name)
        if not _strips_as_phi3(self.tokenizer):
            return other
        return name if other != name else f"{name} (phi3)"

    def _added(self, added: dict[str, Any]) -> tuple[str, int]:
        content = added["content"]
        if added["special"]:
            return content, TokenType.CONTROL
        if self.split or set(content) != {"▁"}:
            return content, TokenType.USER_DEFINED
        # Gemma's runs of spaces. llama.cpp finds and prints a user's token as it is written, and merges a normal one.
        return (" " * len(content), TokenType.USER_DEFINED) if added["normalized"] else (content, TokenType.NORMAL)

    def write(self, writer: Any, size: int) -> None:
        """`size` is the model's, whose spare rows get tokens that no text reaches."""
        tokenizer = self.tokenizer
        tokens, kinds = [f"[PAD{id_}]" for id_ in range(size)], [TokenType.UNUSED] * size
        for token, id_ in tokenizer.definition["model"]["vocab"].items():
            is_byte = not self.split and len(token) == 6 and token.startswith("<0x")
            tokens[id_], kinds[id_] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
        for added in tokenizer.definition["added_tokens"]:
            if added["id"] < size:  # a Gemma 3 without vision has no row for the image token
                tokens[added["id"]], kinds[added["id"]] = self._added(added)
        if self.split:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.split)
        else:  # it joins the pair whose result scores highest, as BPE takes the earliest merge
            ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(self.merges)))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(token, len(self.merges))) for token in tokens])
            writer.add_add_space_prefix(self.prompting.adds_space)
        writer.add_token_merges([" ".join(merge) for merge in self.merges])  # Ollama's Gemma 4 reads them, not scores
        if (unknown := tokenizer.id_of(tokenizer.named.get("unk_token"))) is not None:
            writer.add_unk_token_id(unknown)
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        named_begin = tokenizer.id_of(tokenizer.named.get("bos_token"))
        writer.add_bos_token_id(next(iter(tokenizer.begin), tokenizer.end if named_begin is None else named_begin))
        writer.add_add_bos_token(self.prompting.adds_begin)
        for key, id_ in self.end_tokens.items():
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", id_)
        if self.prompting.chat_template:
            writer.add_chat_template(jinja.system_prefix(self.system) + self.prompting.chat_template)
