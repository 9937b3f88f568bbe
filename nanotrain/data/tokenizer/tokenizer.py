"""A tokenizer.json with its special tokens, and the files through which transformers gets the same ids."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken
from tokenizers.decoders import DecodeStream

from nanotrain.common import UserError, files
from nanotrain.data.tokenizer import jinja

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_USUAL_END_TOKENS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "<EOS>", "[EOS]")
_PROBE = "It's 12345 o'clock,  caf\u00e9 cafe\u0301 \ufb01!\n\n\t x_y(\u4e2d\u6587) \u0627\u0631 \U0001f600  "
_LARGE, _PIECE = 2_000_000, 1 << 16  # characters
_USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ALWAYS_SPECIAL = ("bos_token", "eos_token", "pad_token", "unk_token")


def _without_prefix_space(part: Any) -> Any:
    """A normalizer or pre-tokenizer that puts no space in front of its input."""
    if isinstance(part, list):
        return [_without_prefix_space(item) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    switches = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: switches.get(key, _without_prefix_space(value)) for key, value in part.items()}


class Tokenizer:
    """Special-token strings in the text given to `encode` stay text; `split_special` is the way to have them parsed."""

    def __init__(
        self,
        definition: str,
        config: dict[str, Any],
        origin: str,
        chat_template: str | None = None,
        tool_template: str | None = None,  # the chat template for conversations with tools, where that is another
    ) -> None:
        try:
            self._opening = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # tokenizers raises the bare class
            raise UserError(f"the tokenizer of {origin} cannot be read ({error}). Copy it again.") from None
        self._opening.no_truncation()
        self._opening.no_padding()
        self.origin, self.chat_template, self.tool_template = origin, chat_template, tool_template
        _add_declared_tokens(self._opening, config, origin, f"{chat_template} {tool_template}")
        named = {name: token.content for name, token in _named_tokens(config).items()}
        self.named: dict[str, str] = {name: token for name, token in named.items() if self.id_of(token) is not None}
        if "eos_token" not in self.named:
            end = next((token for token in _USUAL_END_TOKENS if self.id_of(token) is not None), None)
            if end is None:
                raise UserError(
                    f"the tokenizer of {origin} has no end token such as <|endoftext|> or </s>. Name one as eos_token "
                    "in a tokenizer_config.json beside it."
                )
            self.named["eos_token"] = end
        marked = {token.content for token in self._opening.get_added_tokens_decoder().values() if token.special}
        usual = dict.fromkeys(self.named[name] for name in _ALWAYS_SPECIAL if name in self.named)
        self._opening.add_special_tokens([token for token in usual if token not in marked])
        self.size: int = max(self._opening.get_vocab().values()) + 1
        probe = self._opening.encode("a")
        is_added = probe.special_tokens_mask
        self.begin: list[int] = probe.ids[: is_added.index(0)] if 0 in is_added else []

        self.definition: dict[str, Any] = json.loads(self._opening.to_str())
        self._opening.encode_special_tokens = True
        steps = {key: self.definition[key] for key in ("normalizer", "pre_tokenizer")}
        self._continuing = self._opening
        if _without_prefix_space(steps) != steps:
            self._continuing = tokenizers.Tokenizer.from_str(json.dumps(self.definition | _without_prefix_space(steps)))
            self._continuing.encode_special_tokens = True
        self.opens_after_special = '"first"' not in json.dumps(steps)  # whether text gets its prefix space there too
        special = [token for token in self.definition["added_tokens"] if token["special"]]
        self.special: dict[str, int] = {token["content"]: token["id"] for token in special}
        self.end = self.special[self.named["eos_token"]]
        self._strip_left = {token["id"] for token in special if token["lstrip"]}
        self._strip_right = {token["id"] for token in special if token["rstrip"]}

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({'|'.join(map(re.escape, sorted(self.special, key=len, reverse=True)))})")

    def leave_out(self, token: str) -> None:
        """For its last token, a special one. That then stays text wherever it is found, but is still saved."""
        self.size = self.special.pop(token)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Covers what decides the ids, in terms that do not change with the version of `tokenizers`."""
        merges = self.definition["model"].get("merges", [])
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
        return files.fingerprint([self.vocabulary, merges, self.begin, self.end, self.encode([_PROBE], [True])])

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._opening.get_vocab()

    @property
    def templates(self) -> tuple[str | None, str | None]:
        return self.chat_template, self.tool_template

    def id_of(self, token: object) -> int | None:
        return self._opening.token_to_id(token) if isinstance(token, str) else None

    def encode(self, texts: Sequence[str], opens: Sequence[bool]) -> list[list[int]]:
        """No token is added. A text that does not open continues another, so it gets no prefix space."""
        if self._continuing is self._opening:
            return [found.ids for found in self._opening.encode_batch_fast(texts, add_special_tokens=False)]
        groups = {}
        for kind, tokenizer in ((True, self._opening), (False, self._continuing)):
            chosen = [text for text, flag in zip(texts, opens, strict=True) if flag == kind]
            groups[kind] = iter(tokenizer.encode_batch_fast(chosen, add_special_tokens=False))
        return [next(groups[flag]).ids for flag in opens]

    def far_exceeds(self, texts: Sequence[str], limit: int) -> bool:
        """Whether they are too large to tokenize whole, which takes over 100 bytes a character, and cannot fit."""
        if sum(map(len, texts)) <= _LARGE:
            return False
        pieces = (text[start : start + _PIECE] for text in texts for start in range(0, len(text), _PIECE))
        counts = itertools.accumulate(len(self.encode([piece], [False])[0]) for piece in pieces)
        return any(count > 1.01 * limit for count in counts)  # cutting adds a few

    def split_special(self, text: str) -> list[str | int]:
        """Runs of text, and the ids of the special tokens between them."""
        parts: list[Any] = self.special_pattern.split(text)
        for index in range(1, len(parts), 2):
            parts[index] = self.special[parts[index]]
            if parts[index] in self._strip_left:
                parts[index - 1] = parts[index - 1].rstrip()
            if parts[index] in self._strip_right:
                parts[index + 1] = parts[index + 1].lstrip()
        return [part for part in parts if part != ""]

    def split_pieces(self, pieces: Sequence[str]) -> list[list[str | int]]:
        """`split_special` for each piece of one text. A token that strips whitespace does so across pieces too."""
        found = [self.split_special(piece) for piece in pieces]
        for before, after in itertools.pairwise(found):
            last, first = before[-1] if before else "", after[0] if after else ""
            if last in self._strip_right and isinstance(first, str):
                after[:1] = self.split_special(first.lstrip())
            if first in self._strip_left and isinstance(last, str):
                before[-1:] = self.split_special(last.rstrip())
        return found

    def encode_parts(self, sequences: Sequence[Sequence[str | int]], opens: Sequence[bool]) -> list[list[list[int]]]:
        """The ids of each part of each sequence. Every run of text is tokenized apart, and all in one batch."""
        texts, flags = [], []
        for parts, opening in zip(sequences, opens, strict=True):
            for part in parts:
                if isinstance(part, str):
                    texts.append(part)
                    flags.append(opening)
                opening = isinstance(part, int) and self.opens_after_special
        distinct = list(dict.fromkeys(zip(texts, flags, strict=True)))  # rows repeat a template and a system message
        ids = dict(zip(distinct, self.encode([text for text, _ in distinct], [o for _, o in distinct]), strict=True))
        encoded = (ids[piece] for piece in zip(texts, flags, strict=True))
        return [[next(encoded) if isinstance(part, str) else [part] for part in parts] for parts in sequences]

    def decode(self, ids: Sequence[int]) -> str:
        return self._opening.decode(list(ids), skip_special_tokens=False)

    def decode_stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that `tokens` add to `prompt`, a piece for each and one more. A character waits for its last."""
        if self.decode(prompt).endswith("\ufffd"):  # the stream would take the prompt for unfinished, and repeat it
            prompt = self.encode(["."], [True])[0]
        stream, pending = DecodeStream(prompt), []
        for token in tokens:
            pending.append(token)
            try:
                text = stream.step(self._opening, token)
            except Exception:  # a stray byte has spoiled the bytes before it; tokenizers raises the bare class
                stream, text = DecodeStream(pending), self.decode(pending)
            pending = pending if text is None else []
            yield text or ""
        yield self.decode(pending)

    def save(
        self,
        folder: Path,
        max_length: int | None = None,
        chat_template: str | None = None,
        tool_template: str | None = None,
        system: str | None = None,
    ) -> None:
        """The model's template for tools goes with its own chat template, and with no other. Both get `system` for
        conversations without a system message."""
        if chat_template in (None, self.chat_template):
            chat_template, tool_template = self.chat_template, tool_template or self.tool_template
        chat_template, tool_template = (t and jinja.system_prefix(system) + t for t in (chat_template, tool_template))
        with files.atomic(folder / "tokenizer.json") as partial:
            partial.write_text(json.dumps(self.definition, ensure_ascii=False), encoding="utf-8")
        # Only this class takes tokenizer.json as it is, in transformers 4 and 5.
        config: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            "pad_token": self.named["eos_token"],
            "unk_token": None,
            **{name: token for name, token in self.named.items() if name in _USUAL_NAMES},
            **({"model_max_length": max_length} if max_length else {}),
        }
        if others := {name: token for name, token in self.named.items() if name not in _USUAL_NAMES}:
            config["extra_special_tokens"] = others
        if tool_template:  # as a list, which keeps the folder flat; a chat_template.jinja would hide it
            templates = {"default": chat_template, "tool_use": tool_template}
            config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items() if text]
            (folder / "chat_template.jinja").unlink(missing_ok=True)
        elif chat_template:
            (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8", newline="")
        files.write_json(folder / "tokenizer_config.json", config)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from None


def _optional_json(path: Path) -> dict[str, Any]:
    found = files.read_json(path) if path.is_file() else {}
    return {key: value for key, value in found.items() if value is not None}


def _chat_templates(folder: Path, config: dict[str, Any]) -> tuple[str | None, str | None]:
    """The default one and the one for tools. As in transformers, chat_template.jinja hides all in the settings."""
    declared = config.get("chat_template")
    if isinstance(declared, list):
        declared = {str(entry.get("name")): entry.get("template") for entry in declared if isinstance(entry, dict)}
    templates = dict(declared) if isinstance(declared, dict) else {"default": declared}
    if (folder / "chat_template.jinja").is_file():
        templates = {"default": read_text(folder / "chat_template.jinja")}
    if (folder / TOOL_TEMPLATE_FILE).is_file():
        templates["tool_use"] = read_text(folder / TOOL_TEMPLATE_FILE)
    templates = {name: text for name, text in templates.items() if isinstance(text, str)}
    return templates.get("default"), templates.get("tool_use")


def tokenizer_in(folder: Path, origin: str, definition: str | None = None) -> Tokenizer:
    """Reads tokenizer.json, unless its `definition` is given, and the settings beside it."""
    if definition is None and not (folder / "tokenizer.json").is_file():
        raise UserError(f"{origin} has no tokenizer.json. Save one there with transformers' save_pretrained.")
    config = _optional_json(folder / "special_tokens_map.json") | _optional_json(folder / "tokenizer_config.json")
    older = {str(id_): token for token, id_ in _optional_json(folder / "added_tokens.json").items()}
    settings = {"added_tokens_decoder": older} | config
    if re.search("[\ud800-\udfff]", json.dumps(settings, ensure_ascii=False)):
        raise UserError(f"the tokenizer settings of {origin} hold half of a character. Copy them again.")
    definition = definition or read_text(folder / "tokenizer.json")
    return Tokenizer(definition, settings, origin, *_chat_templates(folder, config))


def _token(entry: Any, **defaults: bool) -> AddedToken | None:
    """From a string, or from an object with its content and flags."""
    fields = entry if isinstance(entry, dict) else {"content": entry}
    if not isinstance(fields.get("content"), str) or not fields["content"]:
        return None
    flags = {flag: fields[flag] for flag in _FLAGS if isinstance(fields.get(flag), bool)}
    return AddedToken(fields["content"], **flags | defaults)


def _named_tokens(config: dict[str, Any]) -> dict[str, AddedToken]:
    """By the names under which a chat template gets them, in the order in which transformers adds them."""
    entries = {name: config.get(name) for name in _USUAL_NAMES}
    entries |= {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        entries |= config["extra_special_tokens"]
    return {name: token for name, entry in entries.items() if (token := _token(entry, special=True))}


def _extra_tokens(config: dict[str, Any]) -> list[AddedToken]:
    lists = [config.get("extra_special_tokens"), config.get("additional_special_tokens")]
    entries: list[Any] = next((value for value in lists if value and isinstance(value, list)), [])
    return [token for entry in entries if (token := _token(entry, special=True))]


def _numbered_tokens(config: dict[str, Any], origin: str, added: dict[str, AddedToken]) -> dict[int, AddedToken]:
    """added_tokens_decoder, in the order of its ids. A bare string keeps the flags that it has in `added`."""
    entries = config.get("added_tokens_decoder", {})
    special = {token.content for token in [*_named_tokens(config).values(), *_extra_tokens(config)]}
    numbered = {}
    for id_, entry in entries.items() if isinstance(entries, dict) else [("", entries)]:
        token = _token(entry)
        if isinstance(entry, str):
            token = added.get(entry) or _token(entry, special=entry in special)
        if not token or not id_.isdecimal():
            raise UserError(
                f"the added tokens of {origin} should pair ids with tokens, and hold {entry!r:.60}. Repair "
                "added_tokens_decoder in its tokenizer_config.json, or its added_tokens.json."
            )
        numbered[int(id_)] = token
    return dict(sorted(numbered.items()))


def _add_declared_tokens(tokenizer: tokenizers.Tokenizer, config: dict[str, Any], origin: str, templates: str) -> None:
    """Those that only the settings declare, as transformers adds them. `templates` is the chat templates' text."""
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    numbered = _numbered_tokens(config, origin, added)
    new = {id_: token.content for id_, token in numbered.items() if tokenizer.token_to_id(token.content) is None}
    for token in numbered.values():
        if token.content in added and added[token.content].special:
            token.special = True
    tokenizer.add_tokens([token for token in numbered.values() if repr(token) != repr(added.get(token.content))])
    for id_, content in new.items():
        if tokenizer.token_to_id(content) != id_:
            raise UserError(
                f"the settings of {origin} give the token {content:.60} the id {id_}, but after the tokens of its "
                f"tokenizer.json it gets {tokenizer.token_to_id(content)}, as in transformers. Make "
                "added_tokens_decoder in tokenizer_config.json, or added_tokens.json, agree with tokenizer.json."
            )

    taken = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    named, extra = _named_tokens(config), _extra_tokens(config)
    missing = [token for token in [*named.values(), *extra] if token.content not in taken]
    # A model often has no row for a padding or unknown token that is merely named, and no text needs one.
    needed = {token.content for token in extra}
    needed |= {token.content for name, token in named.items() if name == "eos_token" or name in templates}
    needed |= {token.content for token in missing if token.content in templates}
    unknown = [token for token in missing if tokenizer.token_to_id(token.content) is None]
    if not any(token.content in needed for token in unknown):
        missing = [token for token in missing if token not in unknown]
    tokenizer.add_tokens(missing)
