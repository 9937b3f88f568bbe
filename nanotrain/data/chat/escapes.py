"""Keeps strings in the user's text from meaning something to a template or a tokenizer."""

import re
from typing import Any

ESCAPE, MARK = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode sets aside for a program's own use
HIDDEN = ESCAPE + "~"  # breaks up a string for the template alone: rendering removes it


def escaped(value: Any, special: re.Pattern[str] | None) -> Any:
    """Breaks up the `special` token strings in all text of `value`, so that only the template's own are found."""
    if isinstance(value, str):
        value = value.replace(ESCAPE, ESCAPE + "=")
        return special.sub(lambda match: f"{match[0][0]}{ESCAPE}-{match[0][1:]}", value) if special else value
    if isinstance(value, dict):
        return {escaped(key, special): escaped(item, special) for key, item in value.items()}
    return [escaped(item, special) for item in value] if isinstance(value, list) else value


def unescaped(text: str) -> str:
    return text.replace(ESCAPE + "-", "").replace(ESCAPE + "=", ESCAPE)
