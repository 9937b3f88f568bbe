"""CSV, TSV and spreadsheets. Every cell is text: NA stays NA, and 007 stays 007."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from nanotrain.common import UserError
from nanotrain.data.readers.row import ABOVE_HEADER, LARGEST_ROW, Row, Tally, Usable, plain_name, row_of, too_large

_HEADER_WITHIN = 30  # lines
_IN_A_TITLE = re.compile(r"\d.*[-/.:]\d|.*:$")  # a date, or "Exported:"


def _find_header(head: list[list[str]], usable: Usable) -> tuple[bool, int, int]:
    """The first row that names usable columns or, so that the error can list them, the first with several cells.
    Returns whether it is usable, minus its index, and its width: the greatest of these is the best header."""
    widest, rows = 0, [[plain_name(cell) for cell in row if cell.strip()] for row in head]
    for index, names in enumerate(rows):
        # Below a row that is as wide, a lone "text" may be a cell of data; "prompt" beside "response" is not.
        if usable(names) and (widest < max(2, len(names)) or not any(usable([name]) for name in names)):
            return True, -index, len(names)
        widest = widest if any(map(_IN_A_TITLE.match, names)) else max(widest, len(names))
    return next(((False, -i, len(names)) for i, names in enumerate(rows) if len(names) > 1), (False, -len(rows), 0))


def _rows(records: Iterator[tuple[list[str], str]], skipped: int, tally: Tally) -> Iterator[Row]:
    tally[ABOVE_HEADER] += sum(any(cells) for cells, _ in itertools.islice(records, skipped))
    header = next(records, ([], ""))[0]
    named = max((index + 1 for index, cell in enumerate(header) if cell.strip()), default=0)
    for cells, where in (record for record in records if "".join(record[0]).strip()):
        if [cells[0].removeprefix("\ufeff"), *cells[1:]] == header:
            tally["repeated header(s) skipped"] += 1
        elif len(cells) < named or "".join(cells[named:]).strip():
            raise UserError(
                f"{where} has {len(cells)} cell(s), and the header has {named} ({', '.join(header):.200}). Put cells "
                "that hold the separator or a line break in quotes, name every column, or remove the line."
            )
        else:
            yield row_of(zip(header[:named], cells, strict=False), where)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])


def csv_rows(lines: Iterator[str], name: str, usable: Usable, tabs: bool, tally: Tally) -> Iterator[Row]:
    csv.field_size_limit(LARGEST_ROW)
    head = list(itertools.islice(lines, _HEADER_WITHIN)) or [""]
    found = {m: _find_header([_cells(line, m) for line in head], usable) for m in ("\t,;|" if tabs else ",;\t|")}
    delimiter = max(found, key=found.__getitem__)
    skipped = -found[delimiter][1] % len(head)
    gaps = len(_cells(head[skipped], delimiter)) - 1
    spaced = head[skipped].count(delimiter + " ") == gaps > 0  # "a, b, c"
    reader = csv.reader(
        itertools.chain(head[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced
    )

    def records() -> Iterator[tuple[list[str], str]]:
        yield from ((_cells(line, delimiter), name) for line in head[:skipped])
        where = f"{name}, line {skipped + 1}"
        try:
            for cells in reader:
                if delimiter == "\t" and any(0 < c.count("\t") == c.count("\n") * gaps for c in cells):
                    tally[f"quoted cell(s) in {name} span lines that look like rows: check for a stray quote"] += 1
                yield cells, where
                where = f"{name}, line {skipped + reader.line_num + 1}"
        except csv.Error as error:
            cure = 'Put the cell in quotes, and write "" for each quote inside it.'
            unpaired = UserError(f"{where}: the quotes do not pair up ({error}). {cure}")
            raise too_large(where) if "field larger" in str(error) else unpaired from None

    return _rows(records(), skipped, tally)


def _shown(cell: Any) -> str:
    text = f"{cell:.15g}" if isinstance(cell, float) else str(cell).replace("\r\n", "\n")
    return text.upper() if isinstance(cell, bool) else text


def sheet_rows(file: BinaryIO, name: str, usable: Usable, wanted: str | None, tally: Tally) -> Iterator[Row]:
    import python_calamine

    book = python_calamine.load_workbook(file)
    named = {t: book.get_sheet_by_name(t) for t in book.sheet_names if plain_name(wanted or t) == plain_name(t)}
    sheets = {t: [list(map(_shown, row)) for row in named[t].to_python(skip_empty_area=False)] for t in named}
    headers = {title: _find_header(rows[:_HEADER_WITHIN], usable) for title, rows in sheets.items() if rows}
    chosen = [title for title, header in headers.items() if header[0]] or list(headers)[:1]
    if len(chosen) != 1:
        titles = ", ".join(chosen or book.sheet_names)
        raise UserError(f"{name} has {len(chosen)} sheets to read rows from. Add #sheet=NAME, with one of: {titles}.")
    tally[f"sheet(s) of {name} passed over: only {chosen[0]} has the columns"] += len(headers) - 1
    rows, skipped = sheets[chosen[0]], -headers[chosen[0]][1] % min(len(sheets[chosen[0]]), _HEADER_WITHIN)
    for (top, left), (bottom, _) in named[chosen[0]].merged_cell_ranges or ():  # one cell that several rows share
        for cells in filter(any, rows[top + 1 : bottom + 1] if top > skipped and left < len(rows[0]) else ()):
            cells[left] = rows[top][left]
    return _rows(((cells, f"{name}, row {number}") for number, cells in enumerate(rows, 1)), skipped, tally)
