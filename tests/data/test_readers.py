"""Files as people save them give the same tokens as clean ones."""

import csv
import gzip
import io
import json
import random

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from commands import SAMPLES
from reading import TOKENIZER, learned, lines, table, tokens

from nanotrain.common import UserError
from nanotrain.data.chat.fields import Columns
from nanotrain.data.corpus.corpus import pieces_of
from nanotrain.data.read import json_rows, readers
from nanotrain.data.read.row import LARGEST_ROW, Tally
from nanotrain.data.sources import find_sources

ROWS = [json.loads(line) for line in (SAMPLES / "instruction.jsonl").read_text().splitlines()]
CLEAN = ["sample.txt", "text.jsonl", "instruction.jsonl", "alpaca.json", "instruction.csv", "instruction.tsv"]


def renamed(*names):
    return [dict(zip(names, row.values(), strict=True)) for row in ROWS]


SAVED_AS = {
    "byte-order mark": ("", lambda text: text.encode("utf-8-sig")),
    "UTF-16": ("", lambda text: text.encode("utf-16")),
    "UTF-16 without a mark": ("", lambda text: text.encode("utf-16-le")),
    "UTF-16 big-endian": ("", lambda text: text.encode("utf-16-be")),
    "UTF-32": ("", lambda text: text.encode("utf-32")),
    "Windows-1252": ("", lambda text: text.encode("cp1252")),
    "CRLF": ("", lambda text: text.replace("\n", "\r\n")),
    "CR": ("", lambda text: text.replace("\n", "\r")),
    "gzip": (".gz", lambda text: gzip.compress(text.encode())),
    "zstd": (".zst", lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True)),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("way", SAVED_AS)
def test_encodings(saved, name, way):
    suffix, convert = SAVED_AS[way]
    assert tokens(saved(name + suffix, convert((SAMPLES / name).read_text()))) == tokens(SAMPLES / name)


ARRANGED = {
    "blank lines.jsonl": "\n\n" + lines(ROWS).replace("\n", "\n  \n"),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": lines(ROWS),
    "lines.txt": lines(ROWS),
    "no extension": json.dumps(ROWS, indent=1),
    "indented.jsonl": lines(ROWS, indent=4),
    "commas.jsonl": lines(ROWS).replace("\n", ",\n"),
    "joined files.jsonl": "".join("\ufeff" + lines([row]) for row in ROWS),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}),
    "by id.json": json.dumps(dict(enumerate(ROWS))),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "null.jsonl": lines([row | {"context": row["context"] or None} for row in ROWS]),
    "NaN.jsonl": lines([row | {"context": row["context"] or float("nan")} for row in ROWS]),
    "keys.jsonl": lines(renamed(" Instruction", "CONTEXT", "Response ")),
    "question.jsonl": lines(renamed("question", "context", "answer")),
    "input.jsonl": lines(renamed("input", "context", "output")),
    "semicolons.csv": table(ROWS, delimiter=";"),
    "tabs.csv": table(ROWS, delimiter="\t"),
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "title.csv": "My examples, second draft,,\n\n" + table(ROWS),
    "excel hint.csv": "sep=;\n" + table(ROWS, delimiter=";"),
    "blank rows.csv": table(ROWS).replace("\r\n", "\r\n,,\r\n\r\n"),
    "header twice.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "keys.csv": table(renamed("Instruction ", " Context", "RESPONSE")),
    "index.csv": table([{"": number, **row} for number, row in enumerate(ROWS)]),
}


@pytest.mark.parametrize("name", ARRANGED)
def test_arrangements(saved, name):
    assert tokens(saved(name, ARRANGED[name])) == tokens(SAMPLES / "instruction.jsonl")


def test_every_sample_of_the_same_rows_agrees(tmp_path):
    arrow = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(arrow, tmp_path / "a.parquet", row_group_size=2)
    pyarrow.feather.write_feather(arrow, tmp_path / "a.arrow")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(
        train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[:1])
    ).save_to_disk(tmp_path / "splits")
    written = [tmp_path / name for name in ("a.parquet", "a.arrow", "saved", "splits")]
    for path in [*written, *(SAMPLES / name for name in CLEAN[3:])]:
        assert tokens(path) == tokens(SAMPLES / "instruction.jsonl"), path
    assert tokens(SAMPLES / "sample.txt") == tokens(SAMPLES / "text.jsonl")
    assert tokens(SAMPLES / "sharegpt.json") == tokens(SAMPLES / "messages.jsonl")


def test_folders_and_globs_skip_what_is_not_data_and_say_so(tmp_path, saved, capsys):
    for number, row in enumerate(ROWS):
        saved(f"part{number}.jsonl", lines([row]))
    for name, content in {"README.md": "About", ".hidden": "x", "logo.png": b"\x89PNG\0\0"}.items():
        saved(name, content)
    assert tokens(tmp_path) == tokens(tmp_path / "*.jsonl") == tokens(SAMPLES / "instruction.jsonl")
    assert "skipped 2 file(s)" in capsys.readouterr().err


def test_conversations_in_other_spellings(saved):
    rows = [json.loads(line)["messages"] for line in (SAMPLES / "messages.jsonl").read_text().splitlines()]

    def as_parts(text):
        return [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}]

    spelled = [[{"Role": f" {m['role'].upper()}", "Content": as_parts(m["content"])} for m in row] for row in rows]
    for path in (
        saved("a.jsonl", lines({"Messages": row} for row in spelled)),
        saved("b.jsonl", lines(rows)),
        saved("c.json", json.dumps(rows)),
        saved("d.csv", table([{"messages": json.dumps(row)} for row in rows])),
    ):
        assert tokens(path) == tokens(SAMPLES / "messages.jsonl"), path


@pytest.mark.parametrize("value", ["NA", "null", "007", "a\u2028b\u0085c", "x y " * 70_000], ids=lambda v: ascii(v[:5]))
def test_cells_stay_text(saved, value):
    row = [{"prompt": "p", "completion": value}]
    expected = tokens(saved("clean.jsonl", lines(row)))
    assert TOKENIZER.decode(expected[0]).endswith(value.strip() + "<|endoftext|>")
    assert tokens(saved("raw.jsonl", lines(row, ensure_ascii=False))) == tokens(saved("a.csv", table(row))) == expected


def test_numbers_keep_their_spelling_and_nulls_are_counted(saved):
    tally = Tally()
    numbers = (
        '{"prompt": 12, "completion": 1.50}\n{"prompt": "p", "completion": 0}\n{"prompt": "p", "completion": null}'
    )
    clean = lines([{"prompt": "12", "completion": "1.50"}, {"prompt": "p", "completion": "0"}])
    assert tokens(saved("a.jsonl", numbers), tally) == tokens(saved("b.jsonl", clean))
    assert +tally == {"row(s) dropped: nothing to score": 1}


def test_columns_by_flag(saved):
    path = saved("a.csv", table([{"The Question": "q", "Best Answer": "a", "answer": "wrong"}]))
    expected = tokens(saved("b.jsonl", lines([{"prompt": "q", "completion": "a"}])))
    assert tokens(path, prompt="the question", response="Best Answer") == expected
    assert tokens(path, text="answer") == tokens(saved("c.txt", "wrong"))


BAD = {  # the content, and what the error says after the name of the file
    "broken.jsonl": ('{"text": "a"}\n{"text": "b" "c"}\n', "line 2:.* JSON"),
    "cut.jsonl": ('{"text": "a"}\n\n{"text": "b', "line 3:.* JSON"),
    "cut.json": ('[{"text": "a"},\n', "line 1:.* JSON"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "line 1:.* key"),
    "twice.csv": ("text,Text\na,b", "line 2:.* 'text'"),
    "number.jsonl": ('{"text": "a"}\n5', "line 2:.* 5"),
    "nested.jsonl": ('{"text": {"a": 1}}', "line 1:.* {'a': 1}"),
    "half.jsonl": ('{"text": "\\ud83d"}', "line 1:.*ud83d"),
    "deep.jsonl": ('{"text": "a", "b": ' + "[" * 101 + "]" * 101 + "}", "line 1:.* 100 "),
    "deeper.jsonl": ("[" * 1_000_000, "line 1:.* 100 "),
    "splits.json": ('{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "train, test"),
    "lacks.jsonl": ('{"prompt": "a", "completion": "b"}\n{"prompt": "a"}', "line 2:.*: prompt.*--response-column"),
    "role.jsonl": ('{"messages": [{"role": "narrator", "content": "a"}]}', "'narrator'"),
    "image.jsonl": ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "'image'"),
    "columns.csv": ("Title\nfoo;bar\n1;2", "foo, bar.*--prompt-column"),
    "comma.csv": ("prompt,completion\na,b\nc,d,e", "line 3 .*prompt, completion"),
    "quote.csv": ('prompt,completion\na,"b\nc,d\n', "line 2:.* quote"),
    "mixed.txt": ("é\n".encode() + "é".encode("cp1252") + b" ", "line 2:.* 0xe9.*--encoding"),
    "unsure.txt": (b"It costs \xa55 now\n", "--encoding"),
    "cut.txt.gz": (gzip.compress(b"a" * 99)[:-9], "cut short"),
    "cut.txt.zst": (pyarrow.compress(b"abc" * 99, "zstd", asbytes=True)[:-3], "cut short"),
    "cut.parquet": (b"PAR1\0\0", "cut short"),
    "labels.csv": ("type,content\nimage,a\ntext,b\n", "type, content.*--prompt-column"),
    "weight.jsonl": ('{"messages": [{"role": "user", "content": "a", "weight": 0.1}]}', "weight 0.1"),
    "half-call.jsonl": ('{"messages": [{"role": "bot", "tool_calls": [{"name": "\\ud83d"}]}]}', "line 1:.*ud83d"),
    "rows.txt": ('{"q": "a"}\n{"q": "b"}\n', ": q.*--text-column"),
    "book.pdf": (b"%PDF-1.7", "--encoding"),
}


@pytest.mark.parametrize("name", BAD)
def test_what_is_ambiguous_or_broken_is_named(saved, name):
    with pytest.raises(UserError, match=f"{name}.*{BAD[name][1]}"):
        tokens(saved(name, BAD[name][0]))


@pytest.mark.parametrize("name,start", [("a.jsonl", '{"text": "'), ("a.csv", "text\n")])
def test_a_row_beyond_the_limit_is_refused(saved, name, start):
    with pytest.raises(UserError, match=f"{name}, .* {LARGEST_ROW:,} "):
        tokens(saved(name, start + "x" * (LARGEST_ROW + (2 << 20))))


def random_text(draw):
    bits = [
        "a",
        " ",
        "\n",
        '"',
        ",",
        ";",
        "\\",
        "é",
        "中",
        "😀",
        "{",
        "]",
        "\t",
        "x<|endoftext|>",
        "<|endoftext|>x",
        "word " * 9,
    ]
    return "a" + "".join(draw.choices(bits, k=draw.randrange(30)))


@pytest.mark.parametrize("seed", range(40))
def test_random_content_survives_any_chunking(saved, monkeypatch, seed):
    draw = random.Random(seed)
    texts = [random_text(draw) + "\n" for _ in range(draw.randint(1, 8))]
    rows = [{"text": text, "n": draw.random() * 1e30} for text in texts]
    written = json.dumps(rows, indent=draw.choice([None, 2])) if seed % 2 else lines(rows, ensure_ascii=False)
    for whole in (1 << 20, draw.randint(1, 200)):  # a longer file is streamed
        monkeypatch.setattr(json_rows, "_READ_WHOLE", whole)
        assert [row.fields for row in json_rows.json_rows(io.StringIO(written), "", Columns().usable)] == rows

    monkeypatch.setattr(readers, "_CHUNK", draw.randint(1, 64))
    found = readers.text_rows(io.StringIO("<|endoftext|>\n".join(texts)), "")
    assert "".join(row.fields["text"] + "\0" * (not row.continues) for row in found) == "\0".join(texts) + "\0"

    path = saved("a.csv", table(rows, delimiter=draw.choice(",;\t")).encode(draw.choice(["utf-8", "utf-16"])))
    assert [piece.text for piece in pieces_of(find_sources([str(path)])[0], None, Tally())] == texts


@pytest.mark.parametrize("fields", [{"context": "", "input": "b"}, {"question": "b"}, {"input": "b", "history": "x"}])
def test_no_part_of_a_prompt_is_lost(saved, fields):
    row = {"instruction": "a", "output": "c"}
    assert tokens(saved("a.jsonl", lines([row | fields]))) == tokens(saved("b.jsonl", lines([row | {"context": "b"}])))


def test_a_stray_quote_that_joins_rows_is_refused(saved):
    path = saved("a.tsv", 'prompt\tcompletion\n"To be\ta\nsecond\tb\nA 12"\tc\n')
    with pytest.raises(UserError, match="#format=csv"):
        tokens(path)
    assert learned(f"{path}#format=csv") == ["c$"]
