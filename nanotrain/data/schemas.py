"""JSON Schemas: the one that some responses fit, and its form for other programs."""

import contextlib
import graphlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from nanotrain.data.datasets.responses import LONGEST_LABEL, parsed_json

Schema = dict[str, Any]
SEPARATORS, ANY_ORDER = "x-separators", "x-any-order"  # what a derived schema notes beside the standard's keys

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_MOST_NAMES = 200  # keys of an object, or values of an enum
_USES_OF_A_VALUE = 10  # on average, for an enum
_MAPS_OF_SCHEMAS, _DATA = ("properties", "patternProperties", "$defs", "definitions"), ("const", "enum", "default")


def _of_objects(objects: Sequence[tuple[dict[str, Any], str]]) -> Schema:
    values, order = defaultdict(list), graphlib.TopologicalSorter[str]()
    for fields, prompt in objects:
        for key, value in fields.items():
            values[key].append((value, prompt))
            order.add(key)
        for first, second in itertools.pairwise(fields):
            order.add(second, first)
    once = sum(len(found) == 1 for found in values.values())
    if len(values) > _MOST_NAMES or 2 * once > len(values) > len(objects) / 2 > 1:  # the keys are data too
        return {"additionalProperties": _derived([pair for found in values.values() for pair in found])}
    keys, marks = list(values), {ANY_ORDER: True}
    with contextlib.suppress(graphlib.CycleError):
        keys, marks = list(order.static_order()), {}
    return {
        "properties": {key: _derived(values[key]) for key in keys},
        "required": [key for key in keys if len(values[key]) == len(objects)],
        "additionalProperties": False,
        **marks,
    }


def _derived(values: Sequence[tuple[Any, str]]) -> Schema:
    """Each value comes with its prompt. Texts are an enum if they are few, have no digits, and are not from there."""
    by_type = defaultdict(list)
    for value, prompt in values:
        by_type[_TYPES.get(type(value), "null")].append((value, prompt))
    schema: Schema = {"type": sorted(by_type) if len(by_type) > 1 else next(iter(by_type))}
    if objects := by_type.get("object"):
        schema |= _of_objects(objects)
    if items := [(item, prompt) for array, prompt in by_type.get("array", ()) for item in array]:
        schema["items"] = _derived(items)
    texts = by_type.get("string", ())
    distinct = sorted({text for text, _ in texts})
    are_few = 1 < len(distinct) <= min(_MOST_NAMES, len(texts) / _USES_OF_A_VALUE)
    if are_few and by_type.keys() <= {"string", "null"} and max(map(len, distinct)) <= LONGEST_LABEL:
        is_closed = len(distinct) == len({text for text, _ in texts[: len(texts) // 2]})  # none is new late on
        is_closed &= not any(re.search(r"\d", text) for text in distinct)
        if is_closed and 2 * sum(text.casefold() in prompt for text, prompt in texts) < len(texts):
            schema["enum"] = distinct + [None] * ("null" in by_type)
    return schema


def derived(exchanges: Sequence[tuple[str, str]]) -> Schema | None:
    """From prompts and their responses, in random order, if most of those are JSON."""
    found = [(value, prompt, text) for prompt, text in exchanges if (value := parsed_json(text)) is not None]
    if 2 * len(found) <= len(exchanges):
        return None
    schema = _derived([(value, prompt.casefold()) for value, prompt, _ in found])
    for separators in ((",", ":"), (", ", ": ")):
        spellings = ({json.dumps(v, separators=separators, ensure_ascii=e) for e in (True, False)} for v, _, _ in found)
        if sum(row[2] in each for row, each in zip(found, spellings, strict=True)) > 0.9 * len(found):
            return schema | {SEPARATORS: list(separators)}
    return schema


def mapped(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """With `change` applied to each schema in it."""
    if not isinstance(schema, dict):
        return [mapped(item, change) for item in schema] if isinstance(schema, list) else schema
    inner = dict(schema)
    for key, value in schema.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            inner[key] = {name: mapped(item, change) for name, item in value.items()}
        elif key not in _DATA:
            inner[key] = mapped(value, change)
    return change(inner)


def keys_in(derived: Schema | None) -> set[str]:
    """Of its objects, at any depth."""
    own = (derived or {}).get("properties", {})
    return set(own).union(*map(keys_in, [*own.values(), derived.get("items")])) if derived else set()


def for_other_programs(trained: Schema) -> Schema:
    """llama.cpp and Ollama fix the order of keys. So keys that come in any order are left open."""

    def opened(node: Schema) -> Schema:
        kinds = list({json.dumps(kind): kind for kind in node.get("properties", {}).values()}.values())
        return {"type": node["type"], "additionalProperties": {"anyOf": kinds}} if node.get(ANY_ORDER) else node

    return mapped({key: value for key, value in trained.items() if key != SEPARATORS}, opened)


def only_enum(schema: Schema) -> tuple[str, list[str]] | None:
    """The key and the values, if it is that of an object with one property, which is an enum of texts."""
    with contextlib.suppress(LookupError, ValueError, AttributeError, TypeError):
        ((key, own),) = schema["properties"].items()
        own = schema["$defs"][own["$ref"].removeprefix("#/$defs/")] if "$ref" in own else own
        return key, [value for value in own["enum"] if isinstance(value, str)]
    return None
