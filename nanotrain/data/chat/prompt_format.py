"""--prompt-format: a prompt that is put together from a row's columns."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from nanotrain.common import UserError
from nanotrain.data.read.row import plain_name

# Braces around anything but a name are text, so a format can show JSON as it is.
_PARTS = re.compile(r"\\n|\{\{(?P<quoted>\w[\w ./#()-]*)\}\}|\{(?P<name>\w[\w ./#()-]*)\}")


@dataclass(frozen=True)
class PromptFormat:
    text: str
    is_inherited: bool = False  # from the run that trained the model

    def __post_init__(self) -> None:
        if not self.columns:
            raise UserError(
                f"--prompt-format {self.text!r:.80} names no column, so all prompts would be the same. Put a column's "
                'name in single braces, as in "Intent of: {text}".'
            )

    @functools.cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(plain_name(part["name"]) for part in _PARTS.finditer(self.text) if part["name"]))

    @property
    def takes_any_prompt(self) -> bool:
        """Whether its one name stands for a row's prompt, whatever column that is in."""
        return self.columns == ["prompt"] or (self.is_inherited and len(self.columns) == 1)

    def filled(self, values: Mapping[str, str]) -> str:
        """Of nothing but empty values, it is empty too."""

        def replaced(part: re.Match[str]) -> str:
            if part["name"]:
                return values[plain_name(part["name"])]
            return f"{{{part['quoted']}}}" if part["quoted"] else "\n"

        return _PARTS.sub(replaced, self.text) if any(values[name].strip() for name in self.columns) else ""

    def around(self, prompt: str) -> str:
        return self.filled({self.columns[0]: prompt})
