"""The tokens that a tokenizer's settings declare, which transformers adds to those of tokenizer.json."""

from typing import Any

import tokenizers
from tokenizers import AddedToken

from nanotrain.common import UserError

USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _token(entry: Any, **defaults: bool) -> AddedToken | None:
    """From a string, or from an object with its content and flags."""
    fields = entry if isinstance(entry, dict) else {"content": entry}
    if not isinstance(fields.get("content"), str) or not fields["content"]:
        return None
    flags = {flag: fields[flag] for flag in _FLAGS if isinstance(fields.get(flag), bool)}
    return AddedToken(fields["content"], **flags | defaults)


def named_tokens(config: dict[str, Any]) -> dict[str, AddedToken]:
    """By the names under which a chat template gets them, in the order in which transformers adds them."""
    entries = {name: config.get(name) for name in USUAL_NAMES}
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
    special = {token.content for token in [*named_tokens(config).values(), *_extra_tokens(config)]}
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


def add_declared_tokens(tokenizer: tokenizers.Tokenizer, config: dict[str, Any], origin: str, templates: str) -> None:
    """`templates` is the text of the model's chat templates."""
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
    named, extra = named_tokens(config), _extra_tokens(config)
    missing = [token for token in [*named.values(), *extra] if token.content not in taken]
    # A model often has no row for a padding or unknown token that is merely named, and no text needs one.
    needed = {token.content for token in extra}
    needed |= {token.content for name, token in named.items() if name == "eos_token" or name in templates}
    needed |= {token.content for token in missing if token.content in templates}
    unknown = [token for token in missing if tokenizer.token_to_id(token.content) is None]
    if not any(token.content in needed for token in unknown):
        missing = [token for token in missing if token not in unknown]
    tokenizer.add_tokens(missing)
