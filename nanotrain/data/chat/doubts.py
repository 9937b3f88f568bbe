"""Stops where a column could mean two things, and names the flags for each."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from nanotrain.common import UserError, console
from nanotrain.data.chat import turns
from nanotrain.data.read.row import NUMBERED, Row

_BOOKKEEPING = (  # the last word of a column that says where a row is from
    r"(.*_)?((u?u)?ids?|idx|index|number|ur[li]|link|source|domain|dump|meta(data)?|date|time(stamp)?|year|at"
    r"|author|lang(uage)?|language_score|length|len|count|size|tokens|words|file(name)?|path|split|licen[cs]e|hash)"
    r"|unnamed:_\d+|_.*|(n|num)_.*|"
)
_ABOUT_A_TEXT = re.compile(rf"(.*_)?title|{_BOOKKEEPING}")
_ABOUT_AN_ANSWER = re.compile(
    r"(.*_)?(answers?|responses?|outputs?|completions?|chosen|rejected|solution|reference|target|truth|expected|label"
    rf"|explanation|rationale|feedback|prediction|category|type|topic|tags|info|model|{'|'.join(turns.REASONINGS)})"
    rf"|{_BOOKKEEPING}"
)
_OF_A_PROMPT = re.compile(
    r"(.*_)?(choices?|options?|candidates|endings?)(_?\w)?|answers|answer_?\w|(ans|alt|distractor)_?\d|op[a-e]|[a-e]"
    r"|body|passages?|paragraphs?|article|documents?|contexts|table|schema"
)
LABEL = re.compile(r"(labels?|class|category|intent|target)(_(ids?|idx|index|number))?")
_SENTENCE = re.compile(r"[.!?:]\s*\Z|[。！？：]|\Ayou\b|(\S+\s+){5}|\S{40}", re.IGNORECASE)
_LONGEST_LABEL = 40  # characters


class Doubt(UserError):
    """It is about a whole column, and not about one row."""


def _either(row: Row, name: str, problem: str, purpose: str, flags: str) -> Doubt:
    ignore = f"--ignore-columns {console.quoted(name):.60}"
    return Doubt(f"{row.where}: the column {name:.60} {problem}. {purpose}, add {flags}; to leave it out, add {ignore}")


def check_system(row: Row) -> None:
    """`system` is the usual name for a system message, and as usual for a program's name."""
    if isinstance(text := row.fields["system"], str) and not _SENTENCE.search(text[:200]):
        problem = f"holds {text!r:.60}, which may be no system message"
        raise _either(row, "system", problem, "If it is one", "--system-column system")


def check_reasoning(row: Row, used: Sequence[str], messages: list[turns.Message]) -> None:
    """Of the usual names, only the first means nothing else."""
    for name in used:
        if name in turns.REASONINGS[1:] and "reasoning_content" in messages[-1]:
            problem = "may be reasoning for the model to learn, or a note for people"
            raise _either(row, name, problem, "To learn it", f"--reasoning-column {name}")


def check_contexts(row: Row, prompt: str, contexts: Sequence[str], is_usual_prompt: bool) -> None:
    for name in contexts:
        is_repeated = (prompt, name) == ("prompt", "question") and str(row.fields[name]) in str(row.fields[prompt])
        if is_repeated or not is_usual_prompt:
            raise of_left_out(f"{row.where}: beside {prompt:.60} is the column", [name], [prompt, name])


def check_has_one_response(row: Row, response: str, others: Sequence[str]) -> None:
    for name in others:
        if row.fields[name] not in (None, "", row.fields[response]):
            raise Doubt(
                f"{row.where}: the columns {response} and {name} could each be the response. To learn the first, add "
                f"--response-column {response}; for the other, add --response-column {name}"
            )


def _is_prose(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    is_long = len(value[:41].encode(errors="replace")) > 40  # in bytes, since not every script has spaces
    return is_long or len(value.split(None, 4)) > 3


def _repeats(value: Any, prompt: str, response: str) -> bool:
    """Whether the prompt holds it already, or it is the whole row once more, as Alpaca's `text` is."""
    if isinstance(value, str) and prompt in value and response in value:
        return True
    return turns.holds_turns(value) or all(str(item) in prompt for item in (value if type(value) is list else [value]))


def check_prompt_is_whole(row: Row, names: Sequence[str], unused: Collection[str], by_name_only: bool) -> None:
    """`names` are the columns of the prompt and of the response."""
    prompt, response = (str(row.fields[name] or "") for name in names)

    def may_be_needed(name: str) -> bool:
        value = row.fields[name]
        is_unknown = not (by_name_only or _ABOUT_AN_ANSWER.fullmatch(name)) and _is_prose(value)
        return bool(value and (is_unknown or _OF_A_PROMPT.fullmatch(name))) and not _repeats(value, prompt, response)

    if needed := [name for name in row.fields if name in unused and may_be_needed(name)]:
        whole = [name for name in row.fields if name in (names[0], *needed)]
        raise of_left_out(f"{row.where}: the model would see {names[0]:.60} without", needed, whole)


def of_left_out(problem: str, left_out: Sequence[str], whole: Sequence[str]) -> Doubt:
    form = console.quoted("\\n".join(f"{{{name}}}" for name in whole))
    ignored = " ".join(map(console.quoted, left_out))
    scoring = "To score multiple choice, name the right one's column gold. " if "choices" in left_out else ""
    return Doubt(
        f"{problem} {', '.join(left_out):.200}, which the answer may need. {scoring}To put that into the prompt, add "
        f"--prompt-format {form:.400}; to leave it out, add --ignore-columns {ignored:.400}"
    )


def check_holds_no_rows(row: Row, text: str, usual_columns: Sequence[str]) -> None:
    """JSON that was dumped twice, and YAML, would be learned with their keys and quotes."""
    name = "|".join(usual_columns)
    if re.match(rf'\s*(\[?\s*\{{\s*"({name})"\s*:|(---\s+)?(\w+:\s+)?- ({name}):\s)', text):
        raise UserError(
            f"{row.where} would be learned as one text, but holds rows in YAML or quoted JSON: {text!r:.60}. Save "
            f"them as JSON lines; for the text as it is, write FILE#{'format' if row.is_plain else 'text'}=text."
        )


def check_text_has_no_label(row: Row, unused: Collection[str]) -> None:
    """A `text` that was not asked for by name may be only the prompt."""
    for name, value in row.fields.items():
        is_about = not LABEL.fullmatch(name) and (_ABOUT_A_TEXT.fullmatch(name) or isinstance(value, dict))
        if name in unused and value not in (None, "") and not is_about:
            raise Doubt(
                f"{row.where} has {name:.60} beside its text, and it would not be learned. To predict it, add "
                f"--prompt-column text --response-column {console.quoted(name):.60}; for the text alone, add "
                "--text-column text."
            )


def check_is_a_name(row: Row, only: str) -> None:
    """The first line of a single column may be its first prompt."""
    if any(len(name.split()) > 1 or _SENTENCE.search(name) for name in row.as_given()):
        raise Doubt(
            f"{row.where}: the first line, {only!r:.60}, may be a prompt or a header. For a prompt, add "
            f"--prompt-column {NUMBERED}1; for a header, add --prompt-column {console.quoted(only):.200}"
        )


def of_two_columns(row: Row, prompts: Collection[str], responses: Collection[str]) -> Doubt:
    """Proposes the likelier way round: by their names, or else with a short phrase as the answer to a longer text."""
    first, second = (name for name in row.fields if name)
    one, other = (str(row.fields[name]) for name in (first, second))
    is_label = len(one) < min(len(other), _LONGEST_LABEL) and not _SENTENCE.search(one)
    is_in_order = first in prompts or second in responses or LABEL.fullmatch(second)
    is_reversed = first in responses or LABEL.fullmatch(first) or second in prompts or (is_label and not is_in_order)
    prompt, response = (second, first) if is_reversed else (first, second)
    columns = "--prompt-column {:.200} --response-column {:.200}".format
    found, rest = f"the columns found are: {first:.200}, {second:.200}", ""
    if first.startswith(NUMBERED):
        found = "the file has no header"
    elif all(isinstance(value, str) for value in row.fields.values()):
        places = (f"{NUMBERED}{2 if name == second else 1}" for name in (prompt, response))
        rest = f" If the file's first line is data, the flags are {columns(*places)}."
    flags = columns(console.quoted(prompt), console.quoted(response))
    return Doubt(
        f"{row.where}: {found}, and nothing says which is the prompt.{rest} To answer {row.fields[prompt]!r:.60} with "
        f"{row.fields[response]!r:.60}, and not the reverse, add {flags}"
    )
