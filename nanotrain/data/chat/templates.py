"""Turns a conversation into text and special tokens, and finds the responses in it without editing the template."""

import dataclasses
import datetime
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from nanotrain.common import UserError
from nanotrain.data.chat import thoughts
from nanotrain.data.chat.chat_format import MARK, ChatFormat, common_prefix, escaped, shows, shows_tools, unescaped
from nanotrain.data.chat.fields import Conversation, Message
from nanotrain.data.chat.thoughts import Response
from nanotrain.data.read.row import Tally
from nanotrain.data.tokenizer import jinja, labels
from nanotrain.data.tokenizer.tokenizer import Tokenizer, read_text

Kind = Literal["chat", "instruction", "none"]

INLINED_REASONING = "row(s) have reasoning that the template has no place for: written in <think> tags"
DROPPED_REASONING = "row(s) have reasoning in earlier turns, which the template leaves out"
CHANGED_PROMPT = "row(s) have a prompt whose text the template changes"

_DROPS_TOOLS = (
    "would drop the descriptions of this row's tools. Name a --template that writes them, such as Qwen2.5's, or move "
    "them from the tools field into the system message"
)
_BUILT_IN = Path(__file__).with_name("built_in_templates")


class Span(NamedTuple):
    parts: list[str | int]  # runs of text, and special tokens
    scored: bool


def _is_scored(message: Message) -> bool:
    is_response = message["role"] == "assistant" and message.get("weight") != 0
    return is_response and bool(message["content"].strip() or "tool_calls" in message)


def _last_question(messages: list[Message], before: int) -> int:
    return max((index for index in range(before) if messages[index]["role"] == "user"), default=-1)


def scoring_only(conversation: Conversation, indices: list[int]) -> Conversation:
    messages = conversation.messages[: indices[-1] + 1]
    messages = [m if at in indices or not _is_scored(m) else m | {"weight": 0} for at, m in enumerate(messages)]
    return dataclasses.replace(conversation, messages=messages, whole=conversation.whole or conversation.messages)


class Template:
    def __init__(
        self,
        kind: Kind,
        source: str,
        origin: str,
        tokenizer: Tokenizer,
        today: datetime.date,
        parse_special: bool,
        tool_source: str | None = None,  # the template for conversations with tools, where that is another
        needs_tools: bool = False,
    ) -> None:
        self.kind, self.origin, self.tokenizer, self.parse_special = kind, origin, tokenizer, parse_special
        self._today, self._tool_source = today, tool_source
        self._tool_template: Template | None = None
        self._reasons: set[bool] = set()  # whether the responses so far had reasoning
        self._form = ChatFormat(source, origin, tokenizer, today, needs_tools)
        self.end, self.asks_for_labels = self._form.stops[0], self._form.generation_prompt == labels.ASK
        self.begin = [] if kind == "chat" else tokenizer.begin  # a chat template adds its own, as in transformers

    @property
    def stops(self) -> list[int]:
        """`end`, and any other tokens with which the template ends a response."""
        return list(dict.fromkeys(self._form.stops + (self._tool_template.stops if self._tool_template else [])))

    @property
    def source(self) -> str:
        return self._form.source

    @property
    def for_transformers(self) -> str | None:
        if self.kind == "none":
            return None
        return ("{{- bos_token }}\n" if self.begin and "bos_token" in self.tokenizer.named else "") + self.source

    @property
    def to_save(self) -> tuple[str | None, str | None]:
        """The chat template, and the one for conversations with tools. They keep the date that was trained."""
        for_tools = self._tool_template.for_transformers if self._tool_template else self._tool_source
        chat, for_tools = (text and jinja.with_date(text, self._today) for text in (self.for_transformers, for_tools))
        return chat, for_tools

    @property
    def thinks(self) -> bool | None:
        return self._form.thinks

    @property
    def has_met_reasoning(self) -> bool:
        return True in self._reasons

    def fitted_to_responses(self) -> "Template | None":
        """With thinking switched on or off, if its prompt does otherwise than the responses so far."""
        prompt, reasons = self._form.generation_prompt, self.has_met_reasoning
        is_contrary = thoughts.is_closed_by(prompt) if reasons else self._reasons and thoughts.opened_by(prompt)
        if self.thinks is None or not is_contrary:
            return None
        source = jinja.with_thinking(self.source, reasons)
        return Template(
            self.kind, source, self.origin, self.tokenizer, self._today, self.parse_special, self._tool_source
        )

    def _chosen_for(self, conversation: Conversation) -> "Template":
        if not (conversation.tools and self._tool_source):
            return self
        if not self._tool_template:  # only now, so that a fault in it stops no run without tools
            origin = f"the tool_use template of {self.tokenizer.origin}"
            self._tool_template = Template(
                self.kind, self._tool_source, origin, self.tokenizer, self._today, self.parse_special, needs_tools=True
            )
        return self._tool_template

    def _escaped(self, value: Any) -> Any:
        return escaped(value, None if self.parse_special else self.tokenizer.special_pattern)

    def _prepared(self, conversation: Conversation, scored: list[int]) -> tuple[Conversation, dict[int, Response]]:
        """The conversation as the template gets it, and its assistant turns by index."""
        question = _last_question(conversation.messages, scored[-1] if scored else len(conversation.messages))
        messages, responses = [], {}
        for index, given in enumerate(conversation.messages):
            message = {key: value if key == "content" else self._escaped(value) for key, value in given.items()}
            if self.kind != "instruction" and str(given.get("context", "")).strip():
                message["content"] += f"\n\n{given['context']}"
                del message["context"]
            if given["role"] == "assistant":
                responses[index] = thoughts.placed(message, self._form, self._escaped, is_current=index > question)
                messages.append(responses[index].message)
            else:
                messages.append(message | {"content": self._escaped(message["content"])})
        if scored and responses[scored[-1]].reasoning:
            del messages[scored[-1] + 1 :]  # a later question would make the template drop that reasoning
        return Conversation(messages, self._escaped(conversation.tools), conversation.where), responses

    def _parts(self, pieces: list[str]) -> list[list[str | int]]:
        found = self.tokenizer.split_pieces(pieces)
        return [[unescaped(part) if isinstance(part, str) else part for part in parts] for parts in found]

    def _refusal(self, conversation: Conversation, problem: str) -> UserError:
        return UserError(f"{conversation.where}: {self.origin} {problem}.")

    def prompt(self, conversation: Conversation) -> list[str | int]:
        if (chosen := self._chosen_for(conversation)) is not self:
            return chosen.prompt(conversation)
        return self._parts([self._prompt_for(conversation, len(conversation.messages))])[0]

    def _prompt_for(self, conversation: Conversation, index: int) -> str:
        """What every command sends, to get the turn at this index."""
        earlier, _ = self._prepared(dataclasses.replace(conversation, messages=conversation.messages[:index]), [])
        return self._form.render(earlier, earlier.messages, for_generation=True)

    def divided(self, conversation: Conversation) -> list[Conversation]:
        """A template may write a finished turn otherwise than it asks for it. Such a response gets a row of its own,
        in which it is the last turn and the only one that is scored."""
        if (chosen := self._chosen_for(conversation)) is not self:
            return chosen.divided(conversation)
        scored = [index for index, message in enumerate(conversation.messages) if _is_scored(message)]
        if len(scored) < 2:
            return [conversation]
        prepared, _ = self._prepared(conversation, scored)
        text = self._form.render(prepared, prepared.messages)

        def follows_its_prompt(index: int) -> bool:
            asked = self._prompt_for(conversation, index)
            at_the_edge = text[len(asked) - 1 : len(asked) + 1]
            splits_a_token = index != scored[-1] and at_the_edge == "\n\n"  # which later prompts have whole
            return text.startswith(asked) and not splits_a_token

        if not (apart := [index for index in scored if index and not follows_its_prompt(index)]):
            return [conversation]
        rest = [index for index in scored if index not in apart]
        rows = [scoring_only(conversation, [index]) for index in apart]
        return rows + (self.divided(scoring_only(conversation, rest)) if rest else [])

    def _first_difference(self, conversation: Conversation, index: int, stand_in: Message, text: str) -> int:
        messages = conversation.messages
        marked = self._form.render(conversation, [*messages[:index], stand_in, *messages[index + 1 :]])
        return len(common_prefix(text, marked))

    def _start_of_response(self, conversation: Conversation, index: int, text: str) -> int:
        """For a turn that does not follow its prompt: see where a stand-in first shows, and go back to its header."""
        form = self._form
        stand_in: Message = {"role": "assistant", "content": MARK}
        if form.header:
            calls = conversation.messages[index].get("tool_calls", ())
            renamed = [call | {"function": call["function"] | {"name": MARK}} for call in calls]
            with_calls = stand_in | {"tool_calls": renamed} if calls else stand_in  # their results may need them
            shown = self._first_difference(conversation, index, with_calls, text)
            header = text.rfind(form.header, 0, shown)
            if header >= 0 and not form.ends.search(text, header + len(form.header), shown):
                return header + len(next(opening for opening in form.openings if text.startswith(opening, header)))
        return self._first_difference(conversation, index, stand_in, text)

    def _find_response(
        self, conversation: Conversation, index: int, text: str, asked: str, done: int
    ) -> tuple[int, int]:
        start = len(asked) if asked and text.startswith(asked) else self._start_of_response(conversation, index, text)
        end = self._form.ends.search(text, start)
        if not end or start < done:
            raise self._refusal(conversation, f"does not show where turn {index + 1} is. Name another --template")
        return start, end.end()

    def _check_not_formatted(self, conversation: Conversation) -> None:
        for message in conversation.messages:
            found = self._form.ends.search(message["content"])
            goes_on = found and message["role"] == "assistant" and message["content"][found.end() :].strip()
            if found and (self.kind != "none" or goes_on):
                raise UserError(
                    f"{conversation.where} holds the end token {found[0]}, so it is formatted already. Give it as one "
                    "text field, or as a prompt and a single response with --template none."
                )

    def _rearranged(self, conversation: Conversation, last: int, problem: str) -> Conversation:
        """Mistral's template writes tools and the system message beside the last question, and the system message
        only while no response follows. So later questions go, and the system message is put there for it, if the
        prompt stays just the same. Where neither helps, the `problem` is an error."""
        messages, question = conversation.messages, _last_question(conversation.messages, last)
        if last + 1 < len(messages):
            return dataclasses.replace(conversation, messages=messages[: last + 1])
        if messages[0]["role"] == "system" and question >= 1:
            moved = list(messages)
            moved[question] = moved[question] | {"content": f"{moved[0]['content']}\n\n{moved[question]['content']}"}
            wanted = self._form.render(conversation, messages[: question + 1], for_generation=True)
            if wanted == self._form.render(conversation, moved[1 : question + 1], for_generation=True):
                return dataclasses.replace(conversation, messages=moved[1:])
        raise self._refusal(conversation, problem)

    def _check_response(self, conversation: Conversation, response: Response, shown: str, is_last: bool) -> None:
        if not shows(response.answer.lstrip().removeprefix("<think>"), shown):  # a generation prompt may give that tag
            lost = f"the response {unescaped(response.answer)!r:.60}"
        elif is_last and not shows(response.reasoning, shown):
            lost = "the reasoning of the last response"
        else:
            return
        cure = "Rewrite that turn, or name a --template that writes it as it is, such as Qwen2.5's"
        raise self._refusal(conversation, f"would change, move or drop {lost}. {cure}")

    def spans(self, conversation: Conversation, tally: Tally) -> list[Span]:
        """Prompts and responses by turns, up to the end token of the last response."""
        if (chosen := self._chosen_for(conversation)) is not self:
            return chosen.spans(conversation, tally)
        scored = [index for index, message in enumerate(conversation.messages) if _is_scored(message)]
        if not scored:
            return []
        given, last = conversation, scored[-1]
        conversation, responses = self._prepared(conversation, scored)
        self._check_not_formatted(conversation)
        text = self._form.render(conversation, conversation.messages)
        if problem := self._form.dropped(conversation, last):
            return self.spans(self._rearranged(given, last, problem), tally)

        pieces, done = [], 0
        for index in scored:
            asked = self._prompt_for(given, index) if index else ""
            start, end = self._find_response(conversation, index, text, asked, done)
            self._check_response(conversation, responses[index], text[start:end], index == last)
            pieces += [text[done:start], text[start:end]]
            done = end
        if len(scored) == 1 and not text.startswith(asked):
            pieces = [asked, thoughts.after(asked, thoughts.opened_by(pieces[0]) + pieces[1])]
        self._reasons |= {bool(responses[index].reasoning.strip()) for index in scored}
        prompts = "".join(pieces[::2])
        if conversation.tools and not shows_tools(conversation.tools, prompts):
            return self.spans(self._rearranged(given, last, _DROPS_TOOLS), tally)

        kept = [response for index, response in responses.items() if index <= last and response.reasoning]
        if any(response.is_inlined and shows(response.reasoning, text) for response in kept):
            tally[INLINED_REASONING] += 1
        if not all(shows(response.reasoning, text) for response in kept):
            tally[DROPPED_REASONING] += 1
        if not all(shows(m["content"], prompts) for m in conversation.messages[:last] if m["role"] != "assistant"):
            tally[CHANGED_PROMPT] += 1
        spans = [Span(parts, scored=index % 2 == 1) for index, parts in enumerate(self._parts(pieces))]
        label = labels.label_id(self.tokenizer, responses[last].answer.strip()) if self.asks_for_labels else None
        return spans if label is None else [*spans[:-1], Span([label], True)]  # the end token follows unlearned


def built_in(name: str, tokenizer: Tokenizer) -> str:
    """As a chat template, which writes the begin token itself."""
    source = read_text(_BUILT_IN / f"{name}.jinja").rstrip()
    return "{{- bos_token }}\n" + source if tokenizer.begin and "bos_token" in tokenizer.named else source


def choose_template(choice: str, tokenizer: Tokenizer, today: datetime.date, parse_special: bool = False) -> Template:
    """`choice` is auto, chat, chatml, instruction, none or a file."""
    if choice == "auto":
        choice = "chat" if tokenizer.chat_template else "instruction"
    kind: Kind = "chat"
    tool_source = None
    if choice in ("instruction", "none"):
        kind, origin = cast(Kind, choice), f"the {choice} template"
        source = read_text(_BUILT_IN / f"{choice}.jinja").rstrip()
    elif choice == "chatml":
        source, origin = built_in("chatml", tokenizer), "the chatml template"
    elif choice == "chat" and tokenizer.chat_template:
        source, origin = tokenizer.chat_template, f"the chat template of {tokenizer.origin}"
        tool_source = tokenizer.tool_template
    elif choice == "chat":
        raise UserError(f"{tokenizer.origin} has no chat template. Use --template instruction, or name a file.")
    elif os.path.isfile(choice):
        source, origin = read_text(Path(choice)), choice
    else:
        raise UserError(f"there is no template {choice}. Use auto, chat, chatml, instruction, none, or a Jinja file.")
    return Template(kind, source, origin, tokenizer, today, parse_special, tool_source)
