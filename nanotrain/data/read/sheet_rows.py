"""Spreadsheets. A cell is the text that it shows: 0.15 formatted as a percentage is 15%."""

import contextlib
import re
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from nanotrain.common import UserError
from nanotrain.data.read.row import Row, Tally, UnknownText, Usable, plain_name
from nanotrain.data.read.table_rows import HEADER_WITHIN, find_header, table_rows

# Each viewer shows these two in the way of its own country.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_DOT_IN_A_DATE = re.compile(r'("[^"]*"|\\.)|\.(?!0)')  # which the formatter takes only in quotes
_FOREIGN_NAMES = re.compile(r"\[\$-(?!F[48]00|\w*09\]|en).*(mmm|ddd)")  # of months and days, which it gives in English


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
    named = {t: book.get_sheet_by_name(t) for t in book.sheet_names if plain_name(wanted or t) == plain_name(t)}
    sheets = {title: found for title, sheet in named.items() if (found := sheet.to_python(skip_empty_area=False))}
    headers = {t: find_header([list(map(_plain, row)) for row in sheets[t][:HEADER_WITHIN]], usable) for t in sheets}
    chosen = [title for title, header in headers.items() if header[0]] or list(headers)[:1]
    if len(chosen) != 1:
        titles = ", ".join(chosen or book.sheet_names)
        raise UserError(f"{name} has {len(chosen)} sheets to read rows from. Add #sheet=NAME, with one of: {titles}.")
    (title,) = chosen
    tally[f"sheet(s) of {name} passed over: only {title} has the columns"] += len(headers) - 1
    rows, skipped = _shown(sheets[title], file, title), -headers[title][1] % min(len(sheets[title]), HEADER_WITHIN)
    for (top, left), (bottom, _) in named[title].merged_cell_ranges or ():  # one cell that several rows share
        for cells in filter(any, rows[top + 1 : bottom + 1] if top > skipped and left < len(rows[0]) else ()):
            cells[left] = rows[top][left]
    records = ((cells, f"{name}, row {number}") for number, cells in enumerate(rows, 1))
    return table_rows(records, skipped, usable, tally)
