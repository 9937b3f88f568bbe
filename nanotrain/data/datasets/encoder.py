"""Turns a source's rows into tokens, each within the length limit."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nanotrain.common import UserError, console
from nanotrain.common.files import short_hash
from nanotrain.data import prompts
from nanotrain.data.chat import cutting
from nanotrain.data.chat.cutting import LOST_TAIL, Tokens
from nanotrain.data.chat.fields import Columns, Conversation
from nanotrain.data.chat.marks import Marks
from nanotrain.data.chat.templates import Span, Template
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.data.read.row import Row, Tally
from nanotrain.data.sources import Source
from nanotrain.data.tokenizer import documents
from nanotrain.data.tokenizer.documents import QUOTED_SPECIAL
from nanotrain.data.tokenizer.tokenizer import Tokenizer

NOTHING_TO_SCORE = "row(s) dropped: nothing to score"
EMPTY_PROMPT = "row(s) have an empty prompt"
OWN_SYSTEM = "row(s) have a system message of their own, which stands in place of --system"

_BATCH_ROWS, _BATCH_CHARACTERS = 128, 1 << 18  # the tokenizer needs over 100 bytes for each character

Details = Callable[[Row], Any]  # what an objective keeps of a row beside its tokens


@dataclass
class RowEncoder:
    tokenizer: Tokenizer
    make_template: Callable[[], Template]  # only conversations need one
    columns: Columns
    limit: int
    parse_special: bool
    system: str | None = None  # for conversations that have none
    whole_text: bool = False  # a long `text` row becomes several, as a text file does, instead of losing its tail
    window: int | None = None  # the length of those, if it is not `limit`
    spare_limit: int | None = None  # for a row whose template alone fills `limit`; without it, the row is dropped

    @functools.cached_property
    def template(self) -> Template:
        return self.make_template()

    def _contents(
        self, source: Source, dataset: Dataset, tally: Tally
    ) -> Iterator[tuple[Row, str | Conversation | Iterator[str]]]:
        """A document of a text file comes as its parts, which must be taken before the next row is."""
        columns = self.columns.of(source.options)
        marks = Marks(source.name, source.options.get("marks"), columns.asks)
        stream = source.rows(columns.usable, tally)
        for row in stream:
            names, content, used = columns.read(row)
            unused = dataset.count_read(row, names, used) - columns.ignored
            unused = set() if columns.passes_others_on else unused
            if isinstance(content, str) and columns.asks and dataset.read == 1 and "format" not in source.options:
                columns.check_holds_no_rows(row, content)
            if row.is_plain:
                yield row, documents.parts_of(row, stream)
                continue
            if isinstance(content, str) and columns.asks:
                columns.check_has_no_labels(row, unused - {marks.column})
            answer = content.messages[-1]["content"] if isinstance(content, Conversation) and content.messages else None
            if column := marks.against(row, unused, answer):
                dataset.drop(f"row(s) dropped: {column:.60} marks their answer as bad", tally)
            elif isinstance(content, Conversation) and content.messages:
                dataset.prompt_keys.append(prompts.prompt_key(content))
                dataset.responses.add(answer if answer and content.messages[-1]["role"] == "assistant" else "")
                tally[OWN_SYSTEM] += bool(self.system) and content.messages[0]["role"] == "system"
                yield from ((row, part) for part in self.template.divided(content.with_system(self.system)))
            else:
                yield row, content
        marks.check_clear()

    def check_could_fit(self, conversation: Conversation) -> None:
        if self.tokenizer.far_exceeds(conversation.texts, self.spare_limit or self.limit):
            raise UserError(f"{conversation.where} has millions of characters, and cannot fit. Shorten or remove it.")

    def _spans(self, content: str | Conversation, tally: Tally) -> list[Span]:
        texts = [content] if isinstance(content, str) else [message["content"] for message in content.messages]
        tally[QUOTED_SPECIAL] += not self.parse_special and any(map(self.tokenizer.special_pattern.search, texts))
        if isinstance(content, Conversation):
            self.check_could_fit(content)
            tally[EMPTY_PROMPT] += any(m["role"] == "user" and not m["content"].strip() for m in content.messages)
            return self.template.spans(content, tally)
        if not content.strip():
            return []
        parts = self._parts(content)
        if len(parts) > 1 and parts[-2] == self.tokenizer.end and str(parts[-1]).isspace():
            parts.pop()
        return [Span(parts if parts[-1] == self.tokenizer.end else [*parts, self.tokenizer.end], True)]

    def _parts(self, text: str) -> list[str | int]:
        return self.tokenizer.split_special(text) if self.parse_special else [text]

    def _tokens(self, spans: list[Span], encoded: list[list[int]], begin: list[int]) -> Tokens:
        flags = [span.scored for span in spans for _ in span.parts]
        tokens, scored = list[int](), list[bool]()
        for flag, ids in zip(flags, encoded, strict=True):
            tokens += ids
            scored += [flag] * len(ids)
        if tokens[: len(begin)] != begin:
            tokens, scored = begin + tokens, [False] * len(begin) + scored
        elif len(tokens) > 1 and tokens[0] == tokens[1] == self.tokenizer.id_of(self.tokenizer.named.get("bos_token")):
            tokens, scored = tokens[1:], scored[1:]  # the template's, and one that the user wrote
        return tokens, [False, *scored[1:]]

    def encoded(self, contents: Sequence[str | Conversation], tally: Tally) -> Iterator[Tokens]:
        spans = [self._spans(content, tally) for content in contents]
        parts = [[part for span in row for part in span.parts] for row in spans]
        for content, row, ids in zip(
            contents, spans, self.tokenizer.encode_parts(parts, [True] * len(parts)), strict=True
        ):
            yield self._tokens(row, ids, self.tokenizer.begin if isinstance(content, str) else self.template.begin)

    def fitted(self, conversation: Conversation, whole: Tokens, limit: int, tally: Tally) -> Tokens | None:
        if len(whole[0]) <= limit:
            return whole
        return cutting.fitted(conversation, whole, limit, lambda cut: next(self.encoded([cut], Tally())), tally)

    def _add_conversation(
        self, dataset: Dataset, conversation: Conversation, whole: Tokens, details: Any, tally: Tally
    ) -> None:
        before, dataset.longest = tally[LOST_TAIL], max(dataset.longest, len(whole[0]))
        kept = self.fitted(conversation, whole, self.limit, tally)
        if not kept and self.spare_limit:
            tally["row(s) exceed --seq-len, which their template alone would fill"] += 1
            kept = self.fitted(conversation, whole, self.spare_limit, tally)
        elif kept is not whole:
            dataset.cut.append(len(whole[0]))
            dataset.endless += not kept or tally[LOST_TAIL] > before
        if kept:
            messages = conversation.whole or conversation.messages  # so that its parts are held out together
            dataset.add([kept], json.dumps(messages, sort_keys=True, default=str).encode(), details)
        else:
            dataset.drop(cutting.NO_ROOM, tally)

    def _add_text(
        self, dataset: Dataset, runs: Iterable[tuple[bytes, list[int]]], in_windows: bool, details: Any, tally: Tally
    ) -> None:
        """`runs` are the text's bytes and its tokens, in parts."""
        digest, first_row, length, pending = hashlib.blake2b(digest_size=8), len(dataset), 0, list[int]()
        begin, limit = max(1, len(self.tokenizer.begin)), (in_windows and self.window) or self.limit

        def add(window: list[int]) -> None:
            unscored = begin if len(dataset) == first_row else 1
            dataset.add([(window, [False] * unscored + [True] * (len(window) - unscored))], b"", details)

        for text, tokens in runs:
            digest.update(text)
            dataset.text_bytes += len(text)
            if not length and not self.tokenizer.begin:
                dataset.text_bytes -= len(self.tokenizer.decode(tokens[:1]).replace("\ufffd", "?").encode())
            length += len(tokens)
            pending += tokens if in_windows else tokens[: limit - len(pending)]
            whole_windows = (len(pending) - 1) // limit
            for first in range(0, whole_windows * limit, limit):
                add(pending[first : first + limit + 1])
            del pending[: whole_windows * limit]
        if len(pending) > 1:
            add(pending)
        text_key = int.from_bytes(digest.digest())
        for number in range(len(dataset) - first_row):
            dataset.keys[first_row + number] = (
                short_hash(b"%d/%d" % (text_key, number * limit)) if in_windows else text_key
            )
        dataset.longest = max(dataset.longest, 0 if in_windows else length)
        if not in_windows and length > limit:
            tally[LOST_TAIL] += 1
            dataset.cut.append(length)

    def _runs(self, parts: Iterable[str], tally: Tally) -> Iterator[tuple[bytes, list[int]]]:
        """A long text, which the tokenizer takes a few pieces at a time."""
        is_quoting = False
        for pieces in documents.batches(documents.cut(parts), _BATCH_CHARACTERS):
            is_quoting |= any(self.tokenizer.special_pattern.search(piece.text) for piece in pieces)
            ids = documents.encode(pieces, self.tokenizer, self.parse_special).ids
            yield "".join(piece.text for piece in pieces).encode(), ids.tolist()
        tally[QUOTED_SPECIAL] += is_quoting and not self.parse_special

    def add_batch(self, dataset: Dataset, batch: list[tuple[str | Conversation, bool, Any]], tally: Tally) -> None:
        """Empties `batch`, which has each row, whether it is a text to keep whole, in windows, and its details."""
        encoded = self.encoded([content for content, _, _ in batch], tally)
        for (content, in_windows, details), (tokens, scored) in zip(batch, encoded, strict=True):
            dataset.templated |= isinstance(content, Conversation)
            if not any(scored):
                dataset.drop(NOTHING_TO_SCORE, tally)
            elif isinstance(content, str):
                self._add_text(dataset, [(content.encode(), tokens)], in_windows, details, tally)
            else:
                self._add_conversation(dataset, content, (tokens, scored), details, tally)
        batch.clear()

    def encode(self, source: Source, tally: Tally, details_of: Details = lambda row: None) -> Dataset:
        dataset, batch, size = Dataset(source.name, source.weight), list[tuple[str | Conversation, bool, Any]](), 0
        contents = self._contents(source, dataset, tally)
        with console.progress(f"Reading {source.name}", None, iterable=contents, unit=" rows", delay=1) as bar:
            for row, content in bar:
                in_windows, rest = self.whole_text, iter(list[str]())
                if isinstance(content, Iterator):
                    in_windows, rest = True, content
                    content = "".join(itertools.islice(rest, 2))
                if isinstance(content, str) and len(content) > _BATCH_CHARACTERS:
                    self.add_batch(dataset, batch, tally)
                    runs = self._runs(itertools.chain([content], rest), tally)
                    self._add_text(dataset, runs, in_windows, details_of(row), tally)
                    continue
                batch.append((content, in_windows, details_of(row)))
                size += len(content) if isinstance(content, str) else sum(len(m["content"]) for m in content.messages)
                if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                    self.add_batch(dataset, batch, tally)
                    size = 0
            self.add_batch(dataset, batch, tally)
        if not dataset.read:
            raise UserError(f"{source.name} holds no rows. Check the path, or leave it out.")
        if not len(dataset) and dataset.cut:
            raise UserError(
                f"no row of {source.name} fits into {self.limit:,} tokens beside what the template adds. Use --seq-len "
                f"{max(dataset.cut)}, which fits them all, with a model that has as many positions."
            )
        if not len(dataset):
            raise UserError(
                f"none of the {dataset.read:,} rows of {source.name} has anything to score: their "
                f"{' or '.join(dataset.forms)} fields are empty, hold no response, or are marked bad. Check them."
            )
        return dataset
