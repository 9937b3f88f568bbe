"""Tables under a header: CSV, TSV and spreadsheets. A cell is the text that it shows, such as NA, 007 or 15%."""

import contextlib
import csv
import itertools
import re
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from nanotrain.common import UserError
from nanotrain.data.read.row import LARGEST_ROW, NUMBERED, Row, Tally, Usable, plain_name, row_of, too_large

ABOVE_HEADER = "line(s) above a header skipped"
_HEADER_WITHIN = 30  # lines
_STATEMENT = re.compile(r"([^\s?]+\s+){3,}[^\s?]+|\S+\s+\S+\s.*[.!]")
_IN_A_TITLE = re.compile(r"\d.*[-/.:]\d|.*:$")  # a date, or "Exported:"

# Each viewer shows these two in the way of its own country.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_DOT_IN_A_DATE = re.compile(r'("[^"]*"|\\.)|\.(?!0)')  # which the formatter takes only in quotes
_FOREIGN_NAMES = re.compile(r"\[\$-(?!F[48]00|\w*09\]|en).*(mmm|ddd)")  # of months and days, which it gives in English


class UnknownText(str):
    """A spreadsheet's number or date, which it may show in another way."""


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


def _is_data(first: list[str], below: list[list[str]]) -> bool:
    """No column's name is a statement, or stands in that column again."""
    recurs = any(a.strip() and a == b for row in below if row != first for a, b in zip(first, row, strict=False))
    return len(first) > 1 and (recurs or any(map(_STATEMENT.fullmatch, first)))


def _table_rows(records: Iterator[tuple[list[str], str]], skipped: int, usable: Usable, tally: Tally) -> Iterator[Row]:
    """Without a header, the columns are column_1, column_2 and so on."""
    tally[ABOVE_HEADER] += sum(any(cells) for cells, _ in itertools.islice(records, skipped))
    head = list(itertools.islice(records, _HEADER_WITHIN)) or [([], "")]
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

    return _table_rows(records(), skipped, usable, tally)


def _is_formatted(cell: Any) -> bool:
    return not isinstance(cell, str | bool)


def _plain(cell: Any) -> str:
    """As the General format shows it."""
    text = f"{cell:.15g}" if isinstance(cell, float) else str(cell).replace("\r\n", "\n")
    return text.upper() if isinstance(cell, bool) else text


def _is_xlsx(file: BinaryIO) -> bool:
    return zipfile.is_zipfile(file) and "xl/workbook.xml" in zipfile.ZipFile(file).namelist()


def _shown(cells: list[list[Any]], file: BinaryIO, title: str) -> list[list[str]]:
    """calamine reads every kind of spreadsheet, but no formats. openpyxl has those of an .xlsx."""
    rows = [[UnknownText(_plain(cell)) if _is_formatted(cell) else _plain(cell) for cell in row] for row in cells]
    if not any(_is_formatted(cell) for row in cells for cell in row) or not _is_xlsx(file):
        return rows
    import openpyxl
    import ssf

    formatter = ssf.SSF(locale_support=False, errors="raise")
    sheet = openpyxl.load_workbook(file, read_only=True, data_only=True)[title]
    for row, styled in zip(rows, sheet.iter_rows(1, len(rows), 1, len(rows[0])), strict=False):
        for index, cell in enumerate(styled):
            if isinstance(row[index], UnknownText):
                code = _LOCAL_DATES.get(cell.number_format, cell.number_format)
                code = _DOT_IN_A_DATE.sub(lambda found: found[1] or '"."', code) if cell.is_date else code
                if _FOREIGN_NAMES.search(code):
                    continue
                with contextlib.suppress(Exception):  # whatever the formatter fails on stays unknown
                    row[index] = str(row[index]) if code == "General" else formatter.format(code, cell.value).strip()
    return rows


def sheet_rows(file: BinaryIO, name: str, usable: Usable, wanted: str | None, tally: Tally) -> Iterator[Row]:
    import python_calamine

    book = python_calamine.load_workbook(file)
    titles = [title for title in book.sheet_names if plain_name(wanted or title) == plain_name(title)]
    named = {title: book.get_sheet_by_name(title, load_merged_cells=False) for title in titles}
    sheets = {title: found for title, sheet in named.items() if (found := sheet.to_python(skip_empty_area=False))}
    headers = {t: _find_header([list(map(_plain, row)) for row in sheets[t][:_HEADER_WITHIN]], usable) for t in sheets}
    chosen = [title for title, header in headers.items() if header[0]] or list(headers)[:1]
    if len(chosen) != 1:
        listed = ", ".join(chosen or book.sheet_names)
        raise UserError(f"{name} has {len(chosen)} sheets to read rows from. Add #sheet=NAME, with one of: {listed}.")
    (title,) = chosen
    tally[f"sheet(s) of {name} passed over: only {title} has the columns"] += len(headers) - 1
    rows, skipped = _shown(sheets[title], file, title), -headers[title][1] % min(len(sheets[title]), _HEADER_WITHIN)
    try:
        merged = book.get_sheet_by_name(title, load_merged_cells=True).merged_cell_ranges
    except python_calamine.MergedCellsNotSupported:  # in an .ods
        merged = []
    for (top, left), (bottom, _) in merged:  # one cell that several rows share
        for cells in filter(any, rows[top + 1 : bottom + 1] if top > skipped and left < len(rows[0]) else ()):
            cells[left] = rows[top][left]
    records = ((cells, f"{name}, row {number}") for number, cells in enumerate(rows, 1))
    return _table_rows(records, skipped, usable, tally)
