"""CSV and TSV. Every cell is text: NA stays NA, and 007 stays 007."""

import contextlib
import csv
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

from nanotrain.common import UserError
from nanotrain.data.readers.row import LARGEST_ROW, Row, Tally, by_plain_name, plain_name, too_large

_HEADER_WITHIN = 30  # lines


def _lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    rest, count = "", 0
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        yield from (line + "\n" for line in lines)
        count += len(lines)
        if len(rest) > LARGEST_ROW:
            raise too_large(f"{name}, line {count + 1}")
    yield rest


def _find_header(head: list[str], usable: Callable[[Collection[str]], bool], delimiters: str) -> tuple[int, str]:
    """The first line that names usable columns or, so that the error can list them, the first of the widest."""
    candidates, widest = [], dict.fromkeys(delimiters, 0)
    for index, line in enumerate(head):
        for delimiter in delimiters:
            with contextlib.suppress(csv.Error):
                names = [plain_name(cell) for cell in _cells(line[:65536], delimiter) if cell.strip()]
                below_titles = widest[delimiter] < max(2, len(names))  # else this may be a row of data
                candidates.append((below_titles and usable(names), len(names), -index, delimiter))
                widest[delimiter] = max(widest[delimiter], len(names))
    if known := [candidate for candidate in candidates if candidate[0]]:
        candidates = [candidate for candidate in known if candidate[2] == known[0][2]]
    elif first := [candidate for candidate in candidates if candidate[1] > 1]:
        candidates = [candidate for candidate in first if candidate[2] == first[0][2]]
    _, _, index, delimiter = max(candidates, key=lambda candidate: candidate[:3])
    return -index, delimiter


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def csv_rows(
    chunks: Iterable[str], name: str, usable: Callable[[Collection[str]], bool], tabs: bool, tally: Tally
) -> Iterator[Row]:
    csv.field_size_limit(LARGEST_ROW)
    lines = _lines(chunks, name)
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    skipped, delimiter = _find_header(head, usable, "\t,;|" if tabs else ",;\t|")
    tally["line(s) above a header skipped"] += sum(bool(line.strip(",;\t| \n")) for line in head[:skipped])
    header = _cells(head[skipped], delimiter)
    named = max((index + 1 for index, cell in enumerate(header) if cell.strip()), default=0)
    spaced = head[skipped].count(delimiter + " ") == len(header) - 1 > 0  # "a, b, c"
    body = itertools.chain(head[skipped + 1 :], lines)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        where = f"{name}, line {skipped + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field larger" in str(error):
                raise too_large(where) from None
            raise UserError(
                f'{where}: the quotes do not pair up ({error}). Put the cell in quotes, and write "" for each quote '
                "inside it."
            ) from None
        if not "".join(cells).strip():
            continue
        if delimiter == "\t" and any(0 < cell.count("\t") == cell.count("\n") * (named - 1) for cell in cells):
            tally[f"quoted cell(s) in {name} span lines that look like rows: check for a stray quote"] += 1
        if [cell.removeprefix("\ufeff") for cell in cells] == header:
            tally["repeated header(s) skipped"] += 1
        elif len(cells) < named or "".join(cells[named:]).strip():
            raise UserError(
                f"{where} has {len(cells)} cell(s), and the header has {named} ({', '.join(header):.200}). "
                f"Put cells that hold {delimiter!r} or a line break in quotes, or remove the line."
            )
        else:
            yield Row(by_plain_name(zip(header[:named], cells, strict=False), where), where)
