"""A prepared folder: a tokenizer, and one token file for each source, reused while both stay the same."""

import contextlib
import itertools
import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nanotrain.common import UserError, console
from nanotrain.common.files import PARTIAL, NewerFormat, fingerprint, make_folder, refuse_foreign, rename, write_json
from nanotrain.data.chat.fields import Columns
from nanotrain.data.corpus.token_file import Header, TokenFile, TokenWriter, moving
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import (
    PREPARED,
    PREPARED_FORMAT,
    PREPARED_VERSION,
    PreparedSource,
    Source,
    read_prepared,
)
from nanotrain.data.tokenizer import bpe, documents
from nanotrain.data.tokenizer.tokenizer import TOKENIZER_FILES, Tokenizer, tokenizer_in

ENCODING = 1  # of text into pieces and tokens; part of a token file's source fingerprint
_SAMPLE_DOCUMENTS, _SAMPLE_CHARACTERS = 20_000, 100_000_000  # to train a tokenizer on
_COMMIT_SECONDS = 2
_DRY_RUN_HUB_TOKENS = 2_000_000


def budgets(sources: Sequence[Source], total: int | None) -> list[int | None]:
    """Each source's part of a token budget: by weight, else by size, else equal. None stands for all."""
    sizes = [source.size for source in sources]
    shares = [source.weight or (size if all(sizes) else 1) for source, size in zip(sources, sizes, strict=True)]
    return [total and math.ceil(total * share / sum(shares)) for share in shares]


def stream_budgets(sources: Sequence[Source], total: int | None, spare: int = 0) -> list[int | None]:
    """Files are read whole, and a Hub data set stops at its part of `total`."""
    parts = zip(sources, budgets(sources, total), strict=True)
    return [budget + spare if budget and not source.files else None for source, budget in parts]


def dry_run_budgets(sources: Sequence[Source], wanted: Sequence[int | None]) -> list[int | None]:
    most = _DRY_RUN_HUB_TOKENS
    if not all(source.files for source in sources):
        console.note(f"a dry run reads {most:,} tokens of a Hub data set, so a real run repeats less")
    parts = zip(sources, wanted, strict=True)
    return [budget if source.files else min(budget or most, most) for source, budget in parts]


@dataclass(frozen=True)
class Tokenized:
    source: Source
    files: list[TokenFile]
    count: int  # at most the budget; the files may hold more

    @property
    def documents(self) -> int | None:
        headers = [file.header for file in self.files]
        return sum(header.documents for header in headers if header) if all(headers) else None


def tokenizer_of_token_files(sources: Sequence[Source]) -> Tokenizer | None:
    """The tokenizer that lies beside the first of our token files among the sources."""
    for path in (path for source in sources if source.holds_tokens for path in source.files):
        if not TokenFile(path).header or not (path.parent / "tokenizer.json").is_file():
            raise UserError(f"{path} holds token ids without their tokenizer. Name it with --tokenizer.")
        return tokenizer_in(path.parent, str(path.parent))
    return None


def pieces_of(source: Source, text_column: str | None, tally: Tally) -> Iterator[documents.Piece]:
    columns = Columns(text_column, text_only=True).of(source.options)
    rows = source.rows(columns.usable, tally)
    for row in rows:
        for piece in documents.cut(documents.parts_of(row, rows) if row.is_plain else [str(columns.read(row).value)]):
            if piece.opens and piece.closes and not piece.text.strip():
                tally["empty document(s) skipped"] += 1
            else:
                yield piece


def _empty(source: Source) -> UserError:
    return UserError(f"{source.name} holds no text. Check the path, or leave it out.")


class Corpus:
    def __init__(self, folder: Path, text_column: str | None, parse_special: bool, follows: bool = False) -> None:
        """One that `follows` finds what another process has just written, and must not write it again."""
        self.folder, self.text_column, self.parse_special, self.follows = folder, text_column, parse_special, follows
        make_folder(folder)
        self._record: dict[str, Any] = {"format": PREPARED_FORMAT, "version": PREPARED_VERSION}
        if (folder / PREPARED).exists():
            self._record = read_prepared(folder)
        else:  # our marker would turn somebody's folder into a prepared one
            refuse_foreign(folder, sorted(n for n in os.listdir(folder) if n[0] != "." and not n.endswith(PARTIAL)))
        self._remember()

    def _remember(self, **entries: Any) -> None:
        self._record |= entries
        if not self.follows:
            write_json(self.folder / PREPARED, self._record)

    def _sample(self, sources: Sequence[Source]) -> Iterator[str]:
        """The start of each source, whatever the weights, so that new weights keep the tokenizer."""
        for source in sources:
            count = size = 0
            for piece in pieces_of(source, self.text_column, Tally()):
                yield piece.text
                count, size = count + piece.closes, size + len(piece.text)
                if max(count / _SAMPLE_DOCUMENTS, size / _SAMPLE_CHARACTERS) * len(sources) >= 1:
                    break
            if not size:
                raise _empty(source)

    def trained_tokenizer(self, sources: Sequence[Source], vocab_size: int) -> Tokenizer:
        guesses = sorted(guess for source in sources for guess in source.guesses)
        key = fingerprint([sorted(source.fingerprint for source in sources), self.text_column, vocab_size, *guesses])
        if self._record.get("trained_on") == key and (self.folder / "tokenizer.json").is_file():
            tokenizer = tokenizer_in(self.folder, str(self.folder))
            if tokenizer.fingerprint == self._record.get("tokenizer"):
                return tokenizer
        console.say(f"Training a tokenizer of {vocab_size:,} tokens")
        tokenizer = bpe.train_bpe(self._sample(sources), vocab_size)
        if tokenizer.size < vocab_size:
            console.note(f"the text is enough for only {tokenizer.size:,} of the {vocab_size:,} tokens")
        self.keep(tokenizer)
        self._remember(trained_on=key)
        return tokenizer

    def keep(self, tokenizer: Tokenizer) -> None:
        if self._record.get("tokenizer") != tokenizer.fingerprint:
            if self._record.get("sources"):  # runs may depend on it
                aside = self.folder / f"earlier-{fingerprint(self._record)[:12]}"
                with moving(self.folder.glob("*.tokens")):
                    aside.mkdir(exist_ok=True)
                    shutil.copy(self.folder / PREPARED, aside)
                    for path in [*self.folder.glob("*.tokens"), *(self.folder / n for n in TOKENIZER_FILES)]:
                        if path.exists():
                            rename(path, aside / path.name)
                console.note(f"the tokenizer has changed, so what {self.folder} held is now in {aside}")
            else:
                (self.folder / "chat_template.jinja").unlink(missing_ok=True)
            self._remember(tokenizer=tokenizer.fingerprint, trained_on=None, sources=[])
        if not self.follows:
            tokenizer.save(self.folder)

    def list_sources(self, parts: Sequence[Tokenized]) -> None:
        """Makes the folder usable as --data."""
        entries = [PreparedSource(p.source.name, p.files[0].path.name, p.source.weight, p.count) for p in parts]
        self._remember(sources=[asdict(entry) for entry in entries])

    def tokenized(self, source: Source, tokenizer: Tokenizer, budget: int | None, tally: Tally) -> Tokenized:
        if source.holds_tokens:
            files = [TokenFile(path) for path in source.files]
        else:
            files = [self._token_file(source, tokenizer, budget, tally)]
        for file in files:
            if file.header and file.header.tokenizer.hex() != tokenizer.fingerprint:
                raise UserError(
                    f"{file.path} was written with another tokenizer than {tokenizer.origin}. Prepare it again with "
                    "this one."
                )
            if source.holds_tokens:  # our own are checked as they are found or written
                file.check_sample(tokenizer.size)
        count = min(limit for limit in (sum(f.count for f in files), budget, source.token_limit) if limit is not None)
        if not count:
            raise _empty(source)
        return Tokenized(source, files, count)

    def _token_file(self, source: Source, tokenizer: Tokenizer, budget: int | None, tally: Tally) -> TokenFile:
        origin = fingerprint([source.fingerprint, self.text_column, self.parse_special, ENCODING, *source.guesses])
        key = fingerprint([origin, tokenizer.fingerprint])[:12]
        label = re.sub(r"[^A-Za-z0-9]+", "-", Path(source.name).name)[:40].strip("-") or "data"
        path = next(self.folder.glob(f"*-{key}.tokens"), self.folder / f"{label}-{key}.tokens")
        if path.exists():
            try:
                file = TokenFile(path)
                file.check_sample(tokenizer.size)
                if file.header and (file.header.exhausted or (budget and file.count >= budget)):
                    return file
            except NewerFormat:
                raise
            except UserError:
                console.note(f"{path} is damaged, and is written again")
                path.unlink()
        item_size = 2 if tokenizer.size <= 1 << 16 else 4
        marks = bytes.fromhex(tokenizer.fingerprint), bytes.fromhex(origin)
        empty = Header(item_size, 0, tokenizer.size, tokenizer.end, 0, 0, False, *marks)
        with contextlib.closing(TokenWriter(path, empty)) as writer:
            writer.finish(self._write(writer, source, tokenizer, budget, tally))
        return TokenFile(path)

    def _write(
        self, writer: TokenWriter, source: Source, tokenizer: Tokenizer, budget: int | None, tally: Tally
    ) -> bool:
        """Returns whether the source ran out."""
        done = writer.header
        console.say(f"Tokenizing {source.name}" + (f", going on after {done.count:,} tokens" if done.count else ""))
        stream = itertools.islice(pieces_of(source, self.text_column, tally), done.pieces, None)
        committed, characters = 0.0, 0
        with console.progress("tokens", budget, initial=done.count, unit="", unit_scale=True) as bar:
            for pieces, ids, ends in documents.encoded(stream, tokenizer, self.parse_special):
                if budget:
                    pieces = pieces[: np.searchsorted(ends, budget - writer.header.count) + 1]
                writer.add(ids[: ends[len(pieces) - 1]], len(pieces), sum(piece.closes for piece in pieces))
                if not self.parse_special:
                    quoting = [piece for piece in pieces if tokenizer.special_pattern.search(piece.text)]
                    tally[documents.QUOTED_SPECIAL] += len(quoting)
                characters += sum(len(piece.text) for piece in pieces)
                if not budget and characters < source.size:  # an estimate, from the tokens a character so far
                    bar.total = source.size * (writer.header.count - done.count) // max(characters, 1)
                bar.update(writer.header.count - bar.n)
                if budget and writer.header.count >= budget:
                    return False
                if time.monotonic() - committed > _COMMIT_SECONDS:
                    writer.commit()
                    committed = time.monotonic()
        return True
