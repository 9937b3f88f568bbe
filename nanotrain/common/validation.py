"""Checks values from flags, recipes and files against their types, whose annotations hold the ranges."""

import typing
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from nanotrain.common import UserError

LARGEST = 1 << 62


def up_to(largest: int) -> Meta:
    return Meta(gt=0, le=largest, description=f"above 0 and at most {largest:,}")


_ABOVE_0 = Meta(gt=0, le=LARGEST, description="above 0")
_FROM_0 = Meta(ge=0, le=LARGEST, description="0 or more")

PositiveInt = Annotated[int, _ABOVE_0]
PositiveFloat = Annotated[float, _ABOVE_0]
NonNegativeInt = Annotated[int, _FROM_0]
NonNegativeFloat = Annotated[float, _FROM_0]
Fraction = Annotated[float, Meta(ge=0, lt=1, description="at least 0 and below 1")]

_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "an object"}


def _expected(kind: Any, value: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(parts)}"
    if origin is tuple:
        count = "" if parts[-1] is ... else f" of {len(parts)}"
        return f"a list{count} in which each is {_expected(parts[0], None)}"
    if origin is Annotated:
        bounds = f"at most {LARGEST:,}" if type(value) in (int, float) and value > LARGEST else parts[1].description
        return bounds if type(value) in (int, parts[0]) else f"{_TYPE_NAMES[parts[0]]}, {bounds}"
    return _expected(parts[0], value) if parts else _TYPE_NAMES[kind]  # only an optional type has parts left


def checked(value: Any, kind: Any, name: str) -> Any:
    """`value` as a `kind`. `name` opens the message."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError):
        raise UserError(f"{name} is {value!r:.60}, and must be {_expected(kind, value)}.") from None


def parsed(record: Any, kind: Any, origin: object, cure: str) -> Any:
    """A file's JSON as a dataclass, or another type that msgspec knows."""
    try:
        return msgspec.convert(record, kind, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UserError(f"{origin} is not valid ({error!s:.200}). {cure}") from None
