"""Files written by other programs give the clean file's tokens."""

import bz2
import datetime
import lzma
import re
import shutil
import zipfile

import lz4.frame
import openpyxl
import pandas
import pytest
from commands import refused, run
from reading import learned, lines, table, tokens

from nanotrain.common import UserError
from nanotrain.data.read import json_rows

ROWS = [
    {"prompt": "Name a fruit.", "response": 'A pear, "ripe".\nOr two.'},
    {"prompt": "Code of Namibia", "response": "NA"},
    {"prompt": "The agent", "response": "007"},
]
LANGUAGES = {
    "cp1250": ("Gdzie leży żółta książka?", "Książka leży na półce, obok świecy i łyżki."),
    "cp1251": ("Где находится библиотека?", "Библиотека находится рядом с вокзалом."),
    "cp1252": ("Où est le café ?", "Près de l’hôtel, à côté de la forêt."),
    "cp1253": ("Πού είναι ο σταθμός;", "Ο σταθμός είναι κοντά στην πλατεία της πόλης."),
    "cp932": ("駅はどこですか", "駅は図書館の隣にあります。"),
    "gb18030": ("请问图书馆在哪里", "图书馆在火车站的旁边，走路五分钟就到了。"),
    "cp949": ("도서관은 어디에 있습니까", "도서관은 기차역 옆에 있습니다."),
}


@pytest.fixture
def clean(saved):
    return tokens(saved("clean.jsonl", lines(ROWS)))


@pytest.mark.parametrize("encoding", LANGUAGES)
@pytest.mark.parametrize("english_rows", [0, 300])
def test_a_national_encoding_is_recognised(saved, encoding, english_rows):
    text = table([ROWS[1]] * english_rows + [dict(zip(ROWS[0], LANGUAGES[encoding], strict=True))])
    assert learned(saved("a.csv", text.encode(encoding)))[-1] == LANGUAGES[encoding][1] + "$"


def test_a_named_encoding_overrules_the_guess(saved, base_model, capsys):
    path = saved("a.csv", "prompt,response\nsun,Grüße\n".encode("cp437"))
    assert learned(f"{path}#encoding=CP437") == ["Grüße$"]
    flags = ["--model", base_model, "--data", path, "--dry-run", "--encoding"]
    run("finetune", *flags, "cp437")
    assert "[[Grüße" in capsys.readouterr().err
    assert re.search("a.csv, line 2.* 0x81.*--encoding", refused(capsys, "finetune", *flags, "utf-8"))
    assert "klingon" in refused(capsys, "finetune", *flags, "klingon")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_spreadsheet_saved_as_text_is_a_table(saved, clean, encoding):
    assert tokens(saved("a.txt", table(ROWS, delimiter="\t").encode(encoding))) == clean


def test_prose_with_commas_and_tabs_stays_prose(saved):
    text = "Dear Sir, or Madam\nThank you, it came.\n\tYours,\tA. Reader\n"
    assert learned(saved("a.txt", text)) == [text[1:] + "$"]


@pytest.mark.parametrize("title", ["Exported,2026-03-01", "Sheet:,Tickets", "Tickets,Q3 2026"])
def test_a_title_of_two_cells(saved, clean, title):
    assert tokens(saved("a.csv", f"{title}\n{table(ROWS)}")) == clean


@pytest.mark.parametrize(
    "suffix, compress", [("bz2", bz2.compress), ("xz", lzma.compress), ("lz4", lz4.frame.compress)]
)
def test_compressions(saved, clean, suffix, compress):
    assert tokens(saved(f"a.csv.{suffix}", compress(table(ROWS).encode()))) == clean


def test_an_archive_stands_for_its_one_file(tmp_path, saved, clean):
    saved("inside/a.csv", table(ROWS))
    for kind in ("zip", "gztar"):
        assert tokens(shutil.make_archive(tmp_path / "a", kind, tmp_path / "inside")) == clean
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("__MACOSX/._a.csv", "\0")
    assert tokens(tmp_path / "a.zip") == clean
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("test.csv", table(ROWS))
    with pytest.raises(UserError, match=r"a\.zip.* 2 "):
        tokens(tmp_path / "a.zip")


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
@pytest.mark.parametrize("whole", [1 << 20, 10], ids=["whole", "streamed"])
def test_the_json_layouts_of_pandas(saved, clean, monkeypatch, orient, whole):
    monkeypatch.setattr(json_rows, "_READ_WHOLE", whole)
    assert tokens(saved("a.json", pandas.DataFrame(ROWS).to_json(orient=orient))) == clean


def test_columns_of_numbers_and_rows_without_names(saved, clean):
    assert learned(saved("a.json", '{"prompt": ["a", "b"], "response": [1, 0]}')) == ["1$", "0$"]
    path = saved("b.json", pandas.DataFrame(ROWS).to_json(orient="values"))
    assert tokens(path, prompt="0", response="1") == clean


def test_wrapped_rows_may_exceed_the_limit_for_one_row(saved, clean, monkeypatch):
    monkeypatch.setattr(json_rows, "_READ_WHOLE", 50)
    monkeypatch.setattr(json_rows, "LARGEST_ROW", 100)
    text = lines([{"version": 1, "data": [row | {"note": float("nan")} for row in ROWS]}])
    assert tokens(saved("a.json", text)) == clean


def test_turns_that_pandas_wrote_into_a_cell(tmp_path, clean):
    chats = [[{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["response"]}] for r in ROWS]
    pandas.DataFrame({"messages": chats}).to_csv(tmp_path / "lists.csv")
    pandas.DataFrame({"messages": chats}).to_parquet(tmp_path / "a.parquet")
    pandas.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "arrays.csv", index=False)
    assert tokens(tmp_path / "lists.csv") == tokens(tmp_path / "arrays.csv") == clean


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_spreadsheets(tmp_path, clean):
    cells = [["Prompt", "Response"], *(list(row.values()) for row in ROWS)]
    titled = [["Our examples"], [], cells[0], cells[1], [], *cells[2:]]
    assert tokens(workbook(tmp_path / "a.xlsx", notes=[["Ask Kim"]], rows=titled)) == clean
    both = workbook(tmp_path / "b.xlsx", old=cells[:2], new=cells)
    assert tokens(f"{both}#sheet=New") == clean
    with pytest.raises(UserError, match=r"#sheet=.* old, new"):
        tokens(both)


def test_cells_of_a_spreadsheet_read_as_they_are_shown(tmp_path):
    rows = [["prompt", "response"], *(["a", cell] for cell in (3, 0.1 + 0.2, True, datetime.date(2026, 3, 1)))]
    assert learned(workbook(tmp_path / "a.xlsx", rows=rows)) == ["3$", "0.3$", "TRUE$", "2026-03-01$"]


@pytest.mark.parametrize("title", ["", "Tickets.\nBy Kim.\n2026-01-01\nDraft!\n"])
@pytest.mark.parametrize("other", ["#", "Checked?", "TrainingInfo (EN)", "Unnamed: 0"])
def test_unicode_text_with_any_other_column(saved, clean, title, other):
    text = title + table([{other: "1"} | row for row in ROWS], delimiter="\t")
    assert tokens(saved("a.txt", text.encode("utf-16"))) == clean


def test_a_header_cell_of_two_lines(saved, clean):
    assert tokens(saved("a.csv", table([row | {"TrainingInfo\n(optional)": "x"} for row in ROWS]))) == clean


def test_a_byte_order_mark_is_no_text_where_the_encoding_is_named(saved):
    assert tokens(f"{saved('a.txt', 'Words'.encode('utf-8-sig'))}#encoding=UTF8") == tokens(saved("b.txt", "Words"))


def test_a_readme_in_an_archive_is_passed_over(tmp_path, saved, clean):
    saved("inside/a.csv", table(ROWS))
    saved("inside/README.md", "About")
    assert tokens(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "inside")) == clean


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    path = workbook(tmp_path / "a.xlsx", rows=[["prompt", "response"], ["a", "yes"], ["b"], ["c", "no"]])
    book = openpyxl.load_workbook(path)
    book["rows"].merge_cells("B2:B3")
    book.save(path)
    assert learned(path) == ["yes$", "yes$", "no$"]
