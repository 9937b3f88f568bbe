"""The rewards that --reward knows by name. Each judges a completion's text, and may see the row's own answer."""

import re
import sys
import threading
from collections.abc import Callable
from decimal import Decimal

from nanotrain.data.responses import parsed_json
from nanotrain.data.thoughts import without_reasoning
from nanotrain.inference.metrics import is_right

_THOUSANDS = re.compile(r"(?<=\d)(\\[,; ]|\{,\}|,\\!|[\xa0\u2009\u202f])(?=\d{3}(?!\d))")
_MINUS = str.maketrans(dict.fromkeys("\u2212\u2013\u2012\uff0d", "-"))
_BOX = re.compile(r"\\boxed\b")
_FORMULA = re.compile(r"(?=.*\\[a-z])(\\[a-z]+|[^\\a-zA-Z\x80-\U0010ffff])+")  # LaTeX, and no word beside it
_NUMBER = re.compile(
    r"(?P<minus>(?<![^\W\u3040-\ud7af])(?<!\))-\\?[$€£]?)?"  # after a word or digit it is a hyphen, but not in Chinese
    r"(?<![\d^])(?<!\^[{-])"  # nor is a unit's exponent a number
    r"((?P<fraction>\d*\\[dt]?frac\{-?\d+\}\{\d+\})|((?P<whole>\d+) )?(?P<above>\d+)/(?P<below>[1-9]\d*)"
    r"|(?P<digits>((\d{1,3}(,\d{3})+(?!\d)|\d+)(\.\d+)?|(?<![\w.])\.\d+)([eE][-+]?\d{1,3}\b)?)(?P<power>\^\d+)?)"
)
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,(\d\d?|\d{4,})\s*")  # or a list of two
_SECONDS, _DIGITS = 5, 15


def _final_expression(text: str) -> str | None:
    """The last box, or else the last number, in LaTeX. math-verify's own search misreads numbers in prose."""
    answer = _THOUSANDS.sub("", without_reasoning(text).translate(_MINUS))
    if boxes := list(_BOX.finditer(answer)):
        return answer[boxes[-1].start() :]
    if _FORMULA.fullmatch(answer):
        return rf"\boxed{{{answer.strip('$.')}}}"
    if not (numbers := list(_NUMBER.finditer(answer))):
        return None
    last = numbers[-1].groupdict("")
    if last["digits"]:
        value = f"{Decimal(last['digits'].replace(',', '')):f}^{{{last['power'][1:]}}}".removesuffix("^{}")
    else:
        value = last["fraction"] or rf"{last['whole']}\frac{{{last['above']}}}{{{last['below']}}}"
    return rf"\boxed{{{'-' * bool(last['minus'])}{value}}}"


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
    values = [math_verify.parse(latex, box, parsing_timeout=seconds) for latex in (wanted, given)]
    return float(math_verify.verify(*values, float_rounding=_DIGITS, timeout_seconds=seconds))


def valid_json(text: str, reference: str | None) -> float | None:
    """An object or an array, and nothing beside it."""
    return float(parsed_json(without_reasoning(text)) is not None)


BUILT_IN: dict[str, Callable[[str, str | None], float | None]] = {
    function.__name__: function for function in (exact_match, final_number, valid_json)
}
