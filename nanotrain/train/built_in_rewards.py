"""The rewards that --reward knows by name. Each judges a completion's text, and may see the row's own answer."""

import re
from collections.abc import Callable
from decimal import Decimal

from nanotrain.data.responses import parsed_json, without_reasoning
from nanotrain.inference.metrics import is_right

_NUMBER = re.compile(  # a minus after a word or digit is a hyphen
    r"(?P<minus>(?<![\w)])[-−][$€£]?)?"
    r"(?P<digits>((\d{1,3}(,\d{3})+(?!\d)|\d+)(\.\d+)?|(?<![\w.])\.\d+)([eE][-+]?\d{1,3}\b)?)"
    r"(/(?P<divisor>[1-9]\d*))?"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,(\d\d?|\d{4,})\s*")  # or a list of two


def last_number(text: str) -> Decimal | None:
    answer = without_reasoning(text).partition("<think>")[0]  # reasoning that was cut off is no answer
    matches = list(_NUMBER.finditer(_LATEX_FRACTION.sub(r"\1/\2", answer)))
    if not matches:
        return None
    value = Decimal(matches[-1]["digits"].replace(",", ""))
    value = value / Decimal(matches[-1]["divisor"]) if matches[-1]["divisor"] else value
    return value.copy_negate() if matches[-1]["minus"] else value


def exact_match(text: str, reference: str | None) -> float | None:
    return None if reference is None else float(is_right(text, reference))


def final_number(text: str, reference: str | None) -> float | None:
    wanted = None if not reference or _DECIMAL_COMMA.fullmatch(reference) else last_number(reference)
    return None if wanted is None else float(last_number(text) == wanted)


def valid_json(text: str, reference: str | None) -> float | None:
    """An object or an array, and nothing beside it."""
    return float(parsed_json(without_reasoning(text)) is not None)


BUILT_IN: dict[str, Callable[[str, str | None], float | None]] = {
    function.__name__: function for function in (exact_match, final_number, valid_json)
}
