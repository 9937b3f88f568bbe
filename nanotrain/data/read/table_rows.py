"""Tables under a header, and CSV and TSV. Every cell is text: NA stays NA, and 007 stays 007."""

import csv
import itertools
import re
from collections.abc import Iterator

from nanotrain.common import UserError
from nanotrain.data.read.row import (
    ABOVE_HEADER,
    LARGEST_ROW,
    NUMBERED,
    Row,
    Tally,
    Usable,
    plain_name,
    row_of,
    too_large,
)

HEADER_WITHIN = 30  # lines
_STATEMENT = re.compile(r"([^\s?]+\s+){3,}[^\s?]+|\S+\s+\S+\s.*[.!]")
_IN_A_TITLE = re.compile(r"\d.*[-/.:]\d|.*:$")  # a date, or "Exported:"


def find_header(head: list[list[str]], usable: Usable) -> tuple[bool, int, int]:
    """The first row that names usable columns or, so that the error can list them, the first with several cells.
    Returns whether it is usable, minus its index, and its width: the greatest of these is the best header."""
    widest, rows = 0, [[plain_name(cell) for cell in row if cell.strip()] for row in head]
    for index, names in enumerate(rows):
        # Below a row that is as wide, a lone "text" may be a cell of data; "prompt" beside "response" is not.
        if usable(names) and (widest < max(2, len(names)) or not any(usable([name]) for name in names)):
            return True, -index, len(names)
        widest = widest if any(map(_IN_A_TITLE.match, names)) else max(widest, len(names))
    return next(((False, -i, len(names)) for i, names in enumerate(rows) if len(names) > 1), (False, -len(rows), 0))


def _is_data(first: list[str], below: list[list[str]]) -> bool:
    """No column's name is a statement, or stands in that column again."""
    recurs = any(a.strip() and a == b for row in below if row != first for a, b in zip(first, row, strict=False))
    return len(first) > 1 and (recurs or any(map(_STATEMENT.fullmatch, first)))


def table_rows(records: Iterator[tuple[list[str], str]], skipped: int, usable: Usable, tally: Tally) -> Iterator[Row]:
    """Without a header, the columns are column_1, column_2 and so on."""
    tally[ABOVE_HEADER] += sum(any(cells) for cells, _ in itertools.islice(records, skipped))
    head = list(itertools.islice(records, HEADER_WITHIN)) or [([], "")]
    header, *below = (cells for cells, _ in head)
    numbered = [f"{NUMBERED}{number}" for number in range(1, len(header) + 1)]
    has_header = usable(list(map(plain_name, header))) or not (usable(numbered) or _is_data(header, below))
    header, records = header if has_header else numbered, itertools.chain(head[has_header:], records)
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
    head = list(itertools.islice(lines, HEADER_WITHIN)) or [""]
    found = {m: find_header([_cells(line, m) for line in head], usable) for m in ("\t,;|" if tabs else ",;\t|")}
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
                if tabs and delimiter == "\t" and any(0 < c.count("\t") == c.count("\n") * gaps for c in cells):
                    raise UserError(
                        f"{where}: a quoted cell spans lines that look like rows. If its quote is only text, put the "
                        f'cell in quotes and write "" for it; if the cell is meant so, write {name}#format=csv'
                    )
                yield cells, where
                where = f"{name}, line {skipped + reader.line_num + 1}"
        except csv.Error as error:
            cure = 'Put the cell in quotes, and write "" for each quote inside it.'
            unpaired = UserError(f"{where}: the quotes do not pair up ({error}). {cure}")
            raise too_large(where) if "field larger" in str(error) else unpaired from None

    return table_rows(records(), skipped, usable, tally)
