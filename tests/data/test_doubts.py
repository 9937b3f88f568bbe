"""A column is read or left out only by a convention, or because the user said so. Else the advice works both ways."""

import datetime
import re
import shlex
import zipfile

import datasets
import openpyxl
import pandas
import pytest
from commands import refused, run, sentences, summary, write_rows
from reading import learned, lines, table

import nanotrain
from nanotrain.common import UserError

ROWS = [{"prompt": f"Which berth has boat {n}?", "response": f"Berth {3 * n}."} for n in range(4)]


def beside(**columns):
    return [row | {name: values[n % len(values)] for name, values in columns.items()} for n, row in enumerate(ROWS)]


@pytest.fixture
def dry_run(base_model, capsys):
    def printed(*arguments):
        capsys.readouterr()
        run("finetune", "--lora", "--model", base_model, "--dry-run", "--data", *arguments)
        return capsys.readouterr().err

    return printed


@pytest.fixture
def advice(base_model, capsys):
    """Each set of flags that the refusal says to add."""

    def flags(*arguments):
        message = refused(capsys, "finetune", "--lora", "--model", base_model, "--dry-run", "--data", *arguments)
        return [shlex.split(found) for found in re.findall(r"add (--[^;]*)", message)]

    return flags


@pytest.mark.parametrize("flags", [[], ["--prompt-column", "prompt"]])
@pytest.mark.parametrize(
    "column, value", [("system", "Oracle EBS"), ("reasoning", "seen by the harbour master"), ("thoughts", "ask Pia")]
)
def test_a_column_with_a_conventional_name_and_another_use(saved, dry_run, advice, column, value, flags):
    path = saved("a.csv", table(beside(**{column: [value]})))
    uses, ignores = advice(path, *flags)
    assert value in dry_run(path, *flags, *uses) and value not in dry_run(path, *flags, *ignores)


def test_what_is_plainly_meant_needs_no_flag(saved, dry_run):
    rows = beside(system=["Be brief."], id=[7], category=["boats and their berths"], source=["the old log book"])
    assert "Be brief." in dry_run(saved("a.csv", table(rows)))
    named = ["--prompt-column", "prompt", "--response-column", "response"]
    assert "ask Pia" not in dry_run(saved("b.csv", table(beside(reasoning=["ask Pia"]))), *named)


@pytest.mark.parametrize("reward", [[], ["--reward", "exact_match", "--max-new-tokens", 8]])
@pytest.mark.parametrize(
    "more, needed",
    [
        ({"options": ["Oban", "Mull"]}, "Mull"),
        ({"A": "Oban", "B": "Mull"}, "Mull"),
        ({"Story": "The ferry left Mull at six."}, "left Mull"),
    ],
)
def test_what_the_answer_may_need_is_not_left_out_unasked(saved, dry_run, advice, more, needed, reward):
    path = saved("a.jsonl", lines([more | {"Question": "Where from?", "Answer": "B"}]))
    uses, ignores = advice(path, *reward)
    assert needed in dry_run(path, *reward, *uses)
    printed = dry_run(path, *reward, *ignores)
    assert needed not in printed and f"not used: {', '.join(more).lower()}\n" in printed


def test_naming_the_prompt_does_not_pass_over_its_choices(saved, dry_run, advice):
    path = saved("a.jsonl", lines([{"stem": "Where from?", "choices": {"text": ["Oban", "Mull"]}, "key": "B"}]))
    named = ["--prompt-column", "stem", "--response-column", "key"]
    uses, ignores = advice(path, *named)
    assert "Mull" in dry_run(path, *named, *uses) and "Mull" not in dry_run(path, *named, *ignores)


def test_rows_with_one_prompt_have_their_input_elsewhere(saved, dry_run, advice):
    rows = [{"instruction": "In French:", "source": word, "output": word[::-1]} for word in ("boat", "mast")]
    uses, ignores = advice(path := saved("a.csv", table(rows)))
    assert "French:\nboat" in dry_run(path, *uses) and "boat" not in dry_run(path, *ignores)


def test_two_columns_that_could_be_the_response(saved, dry_run, advice):
    first, second = advice(path := saved("a.csv", table(beside(answer=["Nine"]))))
    assert "[[Berth" in dry_run(path, *first) and "[[Nine" in dry_run(path, *second)


def test_a_reward_is_not_given_for_answers_that_are_marked_as_bad(saved, dry_run, advice):
    path, reward = saved("a.jsonl", lines(beside(label=[True, False]))), ["--reward", "exact_match"]
    assert advice(path, *reward) and "a.jsonl: 2 prompts, " in dry_run(f"{path}#marks=label", *reward)


def test_a_row_without_a_label_is_not_taken_for_text_by_the_trained_model(tmp_path, base_model):
    rows, columns = [{"text": "a", "kind": "b"}, {"text": "c", "kind": None}], {"prompt_column": "text"}
    done = nanotrain.finetune(rows, model=base_model, steps=1, response_column="kind", out=tmp_path / "out", **columns)
    assert nanotrain.evaluate(done, rows)["loss"] == nanotrain.evaluate(done, rows[:1])["loss"]


@pytest.mark.parametrize(
    "column, train, test",
    [
        ("split", "train_sft", "test_ood"),
        ("split", "", "test"),
        ("group", "train", "dev"),
        ("Usage", "Training", "PublicTest"),
        ("meta", {"split": "train"}, {"split": "test"}),
    ],
)
def test_other_spellings_of_a_split_column(saved, column, train, test):
    path = saved("a.jsonl", lines(beside(**{column: [train, train, test, train]})))
    with pytest.raises(UserError, match="#split=train"):
        learned(path)
    assert learned(f"{path}#split=train") == ["Berth 0.$", "Berth 3.$", "Berth 9.$"]
    assert len(learned(path, ignored=frozenset([column.lower()]))) == 4


def test_a_context_joins_only_a_prompt_that_usually_has_one(saved, dry_run, advice):
    path = saved("a.csv", table([{"ticket": "Lost key", "context": "mobile", "team": "locks"}]))
    named = ["--prompt-column", "ticket", "--response-column", "team"]
    uses, ignores = advice(path, *named)
    assert "mobile" in dry_run(path, *named, *uses) and "mobile" not in dry_run(path, *named, *ignores)


def test_a_run_remembers_what_it_was_told_of_its_columns(tmp_path, saved, base_model):
    path = saved("a.csv", table(beside(system=["ERP"], persona=["Skipper"], label=["true", "false"])))
    told = {"ignore_columns": ["System", "label"], "system_column": "persona"}
    done = nanotrain.finetune(path, model=base_model, lora=True, steps=2, out=tmp_path / "out", **told)
    clean = [{"system_prompt": "Skipper"} | row for row in ROWS]
    assert nanotrain.evaluate(done, path) == nanotrain.evaluate(done, clean, system_column="system_prompt")


@pytest.mark.parametrize("column, values", [("label", ["false", "true"]), ("weight", [0, 2.5]), ("is_test", [1, 0])])
def test_a_column_that_may_mark_rows_drops_none_unasked(saved, dry_run, base_model, capsys, column, values):
    path = saved("a.csv", table(beside(**{column: values})))
    message = refused(capsys, "finetune", "--lora", "--model", base_model, "--dry-run", "--data", path)
    assert f"{path}#marks={column}" in message and f"--ignore-columns {column}" in message
    assert "a.csv: 4 rows, " in dry_run(path, "--ignore-columns", column)
    assert "a.csv: 2 rows, " in dry_run(f"{path}#marks={column}")


def test_a_split_column(tmp_path, saved, base_model, capsys):
    path = saved("a.csv", table(beside(Subset=["Train", "Train", "Train", "TEST"])))
    flags = ["--lora", "--model", base_model, "--steps", 1, "--out", tmp_path / "out", "--data"]
    assert f"{path}#split=train" in refused(capsys, "finetune", *flags, path)
    assert f"{path}#split=test" in refused(capsys, "evaluate", "--model", base_model, "--data", path)
    assert "#split=train" in refused(capsys, "pretrain", "--dry-run", "--data", f"{path}#text=prompt")
    assert "#split" in refused(capsys, "finetune", *flags, f"{path}#split=validation")
    run("finetune", *flags, f"{path}#split=train", "--eval-data", f"{path}#split=test")
    assert (summary(tmp_path / "out")["train_rows"], summary(tmp_path / "out")["eval_rows"]) == (3, 1)
    assert len(learned(f"{path}#split=all")) == 4


def test_held_out_rows_that_are_trained_on_are_not_scored(tmp_path, saved, base_model):
    done = nanotrain.finetune(ROWS[:3], eval_data=ROWS[2:], model=base_model, lora=True, steps=1, out=tmp_path / "out")
    assert done.summary["initial_eval_loss"] == pytest.approx(nanotrain.evaluate(base_model, ROWS[3:])["loss"], 1e-3)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("first", ["My oar broke", "My new oar broke in two"])
def test_the_advice_for_a_table_without_a_header_trains_its_labels(saved, dry_run, advice, order, first):
    last = "repairs" if first == "My oar broke" else "sales"
    cells = [("repairs", first), ("moorings", "Is berth nine free?"), (last, "The hull has a crack")]
    path = saved("a.csv", "".join(",".join(row[::order]) + "\n" for row in cells))
    (flags,) = advice(path)
    printed = dry_run(path, *flags)
    assert "a.csv: 3 rows, " in printed
    assert {*re.findall(r"\[\[(\w+)<", printed)} and {*re.findall(r"\[\[(.*)<", printed)} <= {
        "repairs",
        "moorings",
        last,
    }


def test_a_first_prompt_is_not_taken_for_a_header(tmp_path, saved, base_model, capsys):
    path = saved("a.csv", "Where is the cat?\nWhere is the dog?\n")
    flags = ["--model", base_model, "--data", path, "--max-new-tokens", 1, "--out", tmp_path / "out.jsonl"]
    assert "--prompt-column column_1" in refused(capsys, "generate", *flags)
    run("generate", *flags, "--prompt-column", "column_1")
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 2


def test_cells_are_read_as_their_formats_show_them(tmp_path):
    day = datetime.datetime(2025, 11, 4)
    cells = {"8%": (0.08, "0%"), "0042": (42, "0000"), "3.20": (3.2, "0.00"), "Nov 2025": (day, "mmm yyyy")}
    cells |= {
        "€9,300.75": (9300.75, '"€"#,##0.00'),
        "2025-11-04": (day, "mm-dd-yy"),
        "12345678901234": (12345678901234, "General"),
    }
    cells |= {"04.11.2025": (day, "dd.mm.yyyy"), "4. Nov": (day, r"d\. mmm")}
    sheet = (book := openpyxl.Workbook()).active
    sheet["B2"], sheet["C2"] = "prompt", "response"
    for row, (value, code) in enumerate(cells.values(), 3):
        sheet.cell(row, 2, "Show it")
        sheet.cell(row, 3, value).number_format = code
    book.save(tmp_path / "a.xlsx")
    assert learned(tmp_path / "a.xlsx") == [f"{text}$" for text in cells]


def test_a_number_whose_format_cannot_be_read_is_refused_where_it_is_used(tmp_path):
    text = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    share = (
        '<table:table-cell office:value-type="percentage" office:value="0.08"><text:p>8%</text:p></table:table-cell>'
    )
    rows = [text("prompt") + text("response") + text("share"), text("a") + text("b") + share]
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        file.writestr(
            "content.xml", f'<office:spreadsheet><table:table table:name="s">{body}</table:table></office:spreadsheet>'
        )
    assert learned(path) == ["b$"]
    with pytest.raises(UserError, match=r"row 2: .* CSV"):
        learned(path, prompt="prompt", response="share")


def test_class_labels_are_trained_by_their_names(tmp_path, base_model, hub, online):
    rows = datasets.Dataset.from_dict({"text": sentences(3), "label": [1, -1, 0]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["calm", "rough"]))
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for path in ("a.parquet", "saved"):
        assert learned(tmp_path / path, prompt="text", response="label") == ["rough$", "calm$"]
    assert [row["label"] for row in nanotrain.python_data.rows_of(rows, "rows")] == ["rough", None, "calm"]
    hub.repositories["some/sea"] = {"train.parquet": (tmp_path / "a.parquet").read_bytes()}
    flags = ["--model", base_model, "--prompt-column", "text", "--response-column", "label", "--dry-run"]
    assert "[[rough<" in online(0, "finetune", *flags, "--data", "some/sea", with_datasets=True)


def test_rows_from_python_are_asked_about_too(tmp_path, base_model):
    rows = pandas.DataFrame(beside(system=["ERP"]))
    with pytest.raises(UserError, match="--ignore-columns system"):
        nanotrain.finetune(rows, model=base_model, dry_run=True)
    with pytest.raises(UserError, match="--prompt-format"):
        nanotrain.load(base_model).generate_all([{"question": "Which?", "choices": ["Oban", "Mull"]}])


def test_most_prompts_being_empty_is_a_mistake(tmp_path, base_model, capsys):
    path = write_rows(tmp_path / "a.jsonl", [row | {"prompt": ""} for row in ROWS])
    assert "--prompt-column" in refused(capsys, "finetune", "--model", base_model, "--data", path, "--dry-run")


def test_a_text_beside_an_empty_chat_is_no_prompt(base_model):
    with pytest.raises(UserError, match="--prompt-column"):
        nanotrain.load(base_model).generate_all([{"messages": None, "text": "The cat"}])
