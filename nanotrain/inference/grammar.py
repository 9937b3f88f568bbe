"""A JSON Schema as a grammar for llguidance.

Its own grammars fix the order of an object's keys, and a model that has learned another order, or to leave out empty
fields, then writes nonsense. So for a model that was trained on JSON, plain objects get rules of ours: each key at most
once, in any order. A required key that may be null can be left out, and is filled in afterwards.
"""

import json
import re
from typing import Any

from nanotrain.common import UserError
from nanotrain.data import schemas
from nanotrain.data.schemas import Schema

_SPACES = r"[ \t]|\n[ \t]{0,24}"  # bounded, or a model may write them for ever
_MOST_KEYS, _LARGEST_EXACT = 64, 2**53
_NOTES = {"title", "description", "default", "examples", "$defs", "definitions", "$schema"}
_OF_ANY_TYPE = {"enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
_SCALARS = ("null", "string", "number", "integer", "boolean")
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = {"pattern": f"^([1-9][0-9]{{3}}-(1|0[13-9]|02-([01]|2[0-8]))|[1-9][0-9]{_LEAP}|{_LEAP}00)"}


def _mended(node: Schema) -> Schema:
    """llguidance rounds long numbers, and has a 29 February in every year."""
    values = [node.get("const"), *(node["enum"] if isinstance(node.get("enum"), list) else ())]
    if large := [value for value in values if isinstance(value, int) and abs(value) > _LARGEST_EXACT]:
        raise UserError(f"the schema names the number {large[0]}, which is too long to be kept exactly. Make it text.")
    if node.get("format") not in ("date", "date-time"):
        return node
    return {"allOf": [node, _REAL_DAY]} if "pattern" in node else node | _REAL_DAY


def _has_only(node: Schema, *keywords: str) -> bool:
    return all(key in keywords or key in _NOTES or key.startswith("x-") for key in node)


class Grammar:
    def __init__(self, schema: Schema, trained: Schema | None) -> None:
        self._schema, self._trained_keys = schemas.mapped(schema, _mended), schemas.keys_in(trained)
        self._separators, self.fills_in = (trained or {}).get(schemas.SEPARATORS), False
        self._options: dict[str, Any] = {"json_allow_general_unicode_escapes": True, "whitespace_pattern": _SPACES}
        comma, colon, space = 'space "," space', '":" space', f"/{_SPACES}/?"
        if self._separators:  # fixed ones can be forced
            fixed = dict(zip(("item_separator", "key_separator"), self._separators, strict=False))
            self._options |= fixed | {"whitespace_flexible": False, "whitespace_pattern": None}
            comma, colon, space = *map(json.dumps, fixed.values()), '""'
        self._definitions = {key: self._schema[key] for key in ("$defs", "definitions") if key in self._schema}
        self._by_ref = {
            f"#/{key}/{name}": own for key, each in self._definitions.items() for name, own in dict(each).items()
        }
        refs = set(re.findall(r'"\$(?:ref|id)": "(.*?)"', json.dumps(schema)))
        self._is_ours = bool(trained) and refs <= self._by_ref.keys()  # other references need the schema whole
        self._names, self._rules = dict[str, str](), list[str]()
        start = f'start: " "? {self._rule(self._schema)}'  # some tokenizers begin a text with a space
        self.text = "\n".join(
            [start, f"comma: {comma}", f"colon: {colon}", f"space: {space}", 'end: space "}"', *self._rules]
        )

    def _kinds(self, node: Any) -> list[Any]:
        """Its alternatives, if a value's type tells which it is."""
        if not self._is_ours or not isinstance(node, dict):
            return [node]
        kinds = [node]
        if "$ref" in node and _has_only(node, "$ref"):
            kinds = self._kinds(self._by_ref[node["$ref"]])
        elif isinstance(node.get("anyOf"), list) and _has_only(node, "anyOf"):
            kinds = [kind for each in node["anyOf"] for kind in self._kinds(each)]
        elif isinstance(node.get("type"), list) and "enum" not in node and "const" not in node:
            kinds = [node | {"type": name} for name in node["type"]]
        are_told_apart = sum(not isinstance(kind, dict) or kind.get("type") not in _SCALARS for kind in kinds) <= 1
        return kinds if kinds and are_told_apart else [node]

    def _plain(self, node: Any) -> str | None:
        """The type of an object or an array that has no conditions beside its parts."""
        if not self._is_ours or not isinstance(node, dict):
            return None
        if node.get("type") == "array" and isinstance(node.get("items"), dict) and _has_only(node, "type", "items"):
            return "array"
        own, required = node.get("properties"), node.get("required", [])
        if not (isinstance(own, dict) and isinstance(required, list) and all(str(key) in own for key in required)):
            return None
        is_plain = node.get("type") == "object" and _has_only(
            node, "type", "properties", "required", "additionalProperties"
        )
        return "object" if is_plain and len(own) <= _MOST_KEYS and all(own[key] is not False for key in own) else None

    def _may_be_left_out(self, node: Any) -> bool:
        kinds = (kind for kind in self._kinds(node) if isinstance(kind, dict) and not kind.keys() & _OF_ANY_TYPE)
        return any(kind.get("type") == "null" for kind in kinds)

    def _rule(self, node: Any) -> str:
        if (key := json.dumps(node)) not in self._names:
            self._names[key] = name = f"value{len(self._names)}"
            bodies = [self._body(kind, f"{name}_{number}") for number, kind in enumerate(self._kinds(node))]
            self._rules += [f"{name}_{number}: {body}" for number, body in enumerate(bodies)]
            self._rules.append(f"{name}: " + " | ".join(f"{name}_{number}" for number in range(len(bodies))))
        return self._names[key]

    def _body(self, node: Any, name: str) -> str:
        if not (kind := self._plain(node)):
            return "%json " + json.dumps(
                ({} if node is True else node) | self._definitions | {"x-guidance": self._options}
            )
        if kind == "array":
            item = self._rule(node["items"])
            return f'"[" space ({item} (comma {item})* space)? "]"'
        own, others = node["properties"], node.get("additionalProperties", True)
        own = own | dict.fromkeys(sorted(self._trained_keys - own.keys()) if others is not False else (), others)
        needed = [key for key in node.get("required", []) if not self._may_be_left_out(own[key])]
        self.fills_in |= len(needed) < len(node.get("required", []))
        members = []
        for bit, key in enumerate([*dict.fromkeys([*needed, *own])][:_MOST_KEYS]):  # a bit is set for each key so far
            spelled = " | ".join(
                {json.dumps(json.dumps(key, ensure_ascii=x), ensure_ascii=False): 0 for x in (False, True)}
            )
            self._rules.append(f"{name}_key{bit}: ({spelled}) colon {self._rule(own[key])}")
            members.append(f"{name}_key{bit} {name}_later::set_bit({bit}) %if bit_clear({bit})")
        end = "end" + f" %if is_ones([0:{len(set(needed))}])" * bool(needed)
        for rule, before in (("first", "space"), ("later", "comma")):
            self._rules.append(f"{name}_{rule}::_: " + "\n | ".join([end, *(f"{before} {each}" for each in members)]))
        return f'"{{" {name}_first::0x0'

    def _filled(self, value: Any, node: Any) -> Any:
        for kind in self._kinds(node):
            if self._plain(kind) == "array" and isinstance(value, list):
                return [self._filled(item, kind["items"]) for item in value]
            if self._plain(kind) == "object" and isinstance(value, dict):
                value = {key: self._filled(item, kind["properties"].get(key)) for key, item in value.items()}
                return value | {key: None for key in kind.get("required", []) if key not in value}
        return value

    def finished(self, text: str) -> str:
        """A whole answer, with the nulls that it left out."""
        filled = self._filled(json.loads(text), self._schema) if self.fills_in else None
        return json.dumps(filled, separators=self._separators, ensure_ascii=False) if self.fills_in else text
