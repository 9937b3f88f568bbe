"""The rewards that --reward knows by name. Each judges a completion's text, and may see the row's own answer."""

import re
import sys
import threading
from collections.abc import Callable
from decimal import Decimal

from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.data.datasets.responses import parsed_json
from nanotrain.inference.metrics import is_right

_THOUSANDS = re.compile(r"(?<=\d)(,|\\[,; ]|\{,\}|,\\!|[\xa0\u2009\u202f])(?=\d{3}(?!\d))")
_SPELLINGS = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2012\uff0d", "-")
    | {"\xbd": r"\frac{1}{2}", "\xbc": r"\frac{1}{4}", "\xbe": r"\frac{3}{4}", "\xd7": r"\times "}
)
_BOX = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})+)\}")
_LAST_SPAN = re.compile(r"(?:\$|\\[(\[])(?=[^$]*[\\^])([^$]{1,200}?)(?:\$|\\[)\]])\D*\Z")  # of LaTeX, in prose
_FORMULA = re.compile(r"(?=.*[\\^(])(\\[a-z]++|[a-z](?![a-z])|[^\\a-zA-Z\x80-\U0010ffff])++")  # and no word beside it
_NUMBER = re.compile(
    r"(?P<minus>(?<![^\W\u3040-\ud7af])(?<!\))-\\?[$€£]?)?"  # after a word or digit it is a hyphen, but not in Chinese
    r"(?<![\d^])(?<!\^[{-])"  # nor is a unit's exponent a number
    r"((?P<literal>\d+(:\d\d)+|\d{4}-\d\d-\d\d)|(?P<fraction>\d*\\[dt]?frac\{-?[\d.]+\}\{[\d.]+\})"
    r"|((?P<whole>\d+) )?(?P<above>\d+)/(?P<below>[1-9]\d*)"
    r"|(?P<digits>(\d+(\.\d+)?|(?<![\w.])\.\d+)([eE][-+]?\d{1,3}\b)?)"
    r"((?P<times> *\\times *10)?\^\{?(?P<power>-?\d+)\}?)?)"
)
_AMOUNT = re.compile(
    rf"[\s\\$€£]*({_NUMBER.pattern})(\s+[^\W\d_]{{2}}\S*|\s*[^\x00-\x7f]+|\s*\\?%)?\s*"
)  # with its unit
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,(\d\d?|\d{4,})\s*")  # or a list of two
_SECONDS, _DIGITS = 5, 15


def _as_latex(number: re.Match[str]) -> str:
    parts = number.groupdict("")
    if parts["literal"]:
        return rf"\text{{{parts['literal']}}}"
    if parts["digits"]:
        value = f"{Decimal(parts['digits']):f}{parts['times']}^{{{parts['power']}}}".removesuffix("^{}")
    else:
        value = parts["fraction"] or rf"{parts['whole']}\frac{{{parts['above']}}}{{{parts['below']}}}"
    return "-" * bool(parts["minus"]) + value


def _final_expression(text: str) -> str | None:
    """The last box, formula or number, in LaTeX. math-verify's own search misreads numbers in prose."""
    answer = _THOUSANDS.sub("", without_reasoning(text).partition("<think>")[0].translate(_SPELLINGS))
    if formulas := _BOX.findall(answer) or _LAST_SPAN.findall(answer[-1000:]):
        return _as_latex(amount) if (amount := _AMOUNT.fullmatch(formulas[-1])) else str(formulas[-1])
    if _FORMULA.fullmatch(answer) and not _AMOUNT.fullmatch(answer):
        return answer.strip("$.")
    numbers = list(_NUMBER.finditer(answer))
    return _as_latex(numbers[-1]) if numbers else None


def exact_match(text: str, reference: str | None) -> float | None:
    return None if reference is None else float(is_right(text, reference))


def final_number(text: str, reference: str | None) -> float | None:
    if not reference or _DECIMAL_COMMA.fullmatch(reference) or not (wanted := _final_expression(reference)):
        return None
    if not (given := _final_expression(text)) or given == wanted:
        return float(given == wanted)
    import math_verify

    # Its time limit is an alarm signal, which Windows and other threads do not get.
    seconds = _SECONDS if sys.platform != "win32" and threading.current_thread() is threading.main_thread() else None
    box = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    values = [math_verify.parse(rf"\boxed{{{latex}}}", box, parsing_timeout=seconds) for latex in (wanted, given)]
    return float(math_verify.verify(*values, float_rounding=_DIGITS, timeout_seconds=seconds))


def valid_json(text: str, reference: str | None) -> float | None:
    """An object or an array, and nothing beside it."""
    return float(parsed_json(without_reasoning(text)) is not None)


BUILT_IN: dict[str, Callable[[str, str | None], float | None]] = {
    function.__name__: function for function in (exact_match, final_number, valid_json)
}
