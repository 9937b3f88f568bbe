"""Confidence, suspects.csv and --schema."""

import csv
import json
import math
import random
import shutil

import jsonschema
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from commands import refused, run, sentences, write_rows

import nanotrain
from nanotrain.data import schemas
from nanotrain.formats.hf.pretrained import Pretrained, TrainingInfo
from nanotrain.inference.confidence import Confidence
from nanotrain.inference.guides import Grammars
from nanotrain.inference.sampling import Decision
from nanotrain.jobs import suspects

LABELS = {"cat": "pet", "hill": "pet place", "red": "old colour"}
TRAINING = ["--template", "chatml", "--lr", 3e-3, "--precision", "fp32"]


def labelled(count, seed):
    draw = random.Random(seed)
    others = ["the", "a", "sat", "ran", "on", "and", "saw"]
    rows = [(" ".join([*draw.choices(others, k=4), word]), word) for word in draw.choices(list(LABELS), k=count)]
    return [{"prompt": text, "response": LABELS[word], "confidence": f"={n}"} for n, (text, word) in enumerate(rows)]


@pytest.fixture(scope="module", params=["sft", "classify"])
def on_labels(request, tmp_path_factory, base_model):
    """The first eight rows have a wrong label."""
    folder, rows = tmp_path_factory.mktemp("labels"), labelled(240, 0)
    for row in rows[:8]:
        row["response"] = "pet" if row["response"] != "pet" else "old colour"
    flags = ["--classify"] if request.param == "classify" else [*TRAINING, "--steps", 200]
    data = ["--data", write_rows(folder / "rows.jsonl", rows), "--eval-fraction", 0.2]
    run("finetune", "--model", base_model, *data, *flags, "--eval-every", 1000, "--out", folder / "run")
    return folder / "run"


def test_suspects_begin_with_the_wrong_labels(on_labels):
    with (on_labels / "suspects.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["prompt", "response", "given_confidence", "prediction", "confidence"] and len(rows) == 240
    assert {row["given_confidence"] for row in rows[:8]} == {f"'={n}" for n in range(8)}
    assert all(row["prediction"] == LABELS[row["prompt"].split()[-1]] for row in rows[:8])


def test_any_prompt_gets_a_label_and_a_strange_one_a_low_confidence(on_labels, tmp_path):
    model, rows = nanotrain.load(on_labels), labelled(30, 1)
    known, strange = model.answer_all([row["prompt"] for row in rows]), model.answer_all(["XYZ?", "1984", ""])
    assert [answer.text for answer in known] == [row["response"] for row in rows]
    assert np.median([answer.confidence for answer in known]) > 0.8
    assert all(answer.text in LABELS.values() and answer.confidence <= 0.2 for answer in strange[:2])
    assert strange[2] == nanotrain.Answer(text=None, confidence=None)
    assert model.generate("XYZ?") == strange[0].text
    assert model.answer_all(["XYZ?"], choices="auto")[0].confidence <= 0.2
    exported = nanotrain.load(nanotrain.export(on_labels, out=tmp_path / "exported"))
    assert exported.answer_all(["XYZ?"])[0].confidence == pytest.approx(strange[0].confidence, abs=1e-3)


def test_without_its_sources_a_run_ends_with_the_same_fit(on_labels, tmp_path, capsys):
    copy, rows = shutil.copytree(on_labels, tmp_path / "run"), on_labels.parent / "rows.jsonl"
    shutil.rmtree(copy / "final")
    away = rows.rename(tmp_path / "away")
    try:
        run("finetune", "--out", copy)
    finally:
        away.rename(rows)
    assert "there is no suspects.csv" in capsys.readouterr().err
    assert (copy / "final/confidence.json").read_bytes() == (on_labels / "final/confidence.json").read_bytes()


@pytest.mark.parametrize("kind", ["chats", "repeats"])
def test_responses_that_merely_repeat_are_no_labels(base_model, tmp_path, kind):
    def turns(*texts):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}

    chats = [turns(text, text[::-1], "Bye", ("Goodbye", "So long")[n % 2]) for n, text in enumerate(sentences(12))]
    data = write_rows(
        tmp_path / "a.jsonl", chats if kind == "chats" else [turns(f"{n}", f"{n + 1}") for n in range(5)] * 4
    )
    run("finetune", "--model", base_model, "--data", data, *TRAINING, "--steps", 2, "--out", tmp_path / "run")
    assert not list(tmp_path.rglob("confidence.json")) + list(tmp_path.rglob("suspects.csv"))


def test_the_confidence_of_free_text_is_its_probability_in_transformers(on_labels):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(on_labels / "final", dtype=torch.float64)
    asked, model = (
        [{"role": "user", "content": "a red cat"}],
        nanotrain.load(on_labels, precision="fp32", choices="none"),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(on_labels / "final")
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    out = theirs.generate(**ids, max_new_tokens=30, do_sample=False, output_logits=True, return_dict_in_generate=True)
    expected = math.prod(logits.softmax(1).max().item() for logits in out.logits)
    assert model.answer_all([asked])[0].confidence == pytest.approx(expected, rel=2e-3)
    assert model.answer_all([asked], max_new_tokens=1)[0].confidence == 0  # it is cut off


@pytest.mark.parametrize("true", [0.5, 2.0])
def test_calibration_finds_the_temperature_at_which_labels_were_drawn(true):
    draw, answers = np.random.default_rng(0), []
    for logits in draw.normal(0, 2 * true, (3000, 5)):
        right = draw.choice(5, p=torch.from_numpy(logits / true).softmax(0).numpy())
        answers.append(([1], "a", [Decision.of(logits, logits.argmax(), 5)], right == logits.argmax()))
    assert Confidence(1.0, 0.0, 1, {}, {}).calibrated(answers).temperature == pytest.approx(true, rel=0.11)


def test_a_row_is_left_out_of_its_own_class_and_its_own_tokens_are_not_stored():
    features, classes = F.normalize(torch.randn(9, 4) + 2 * torch.eye(4)[[0, 1, 2] * 3]), torch.arange(9) % 3
    logits = suspects.left_out_logits(features, classes, 3)
    others = torch.stack([features[1:][classes[1:] == own].sum(0) for own in range(3)])
    assert F.normalize(logits[0], dim=0) == pytest.approx(
        F.normalize(F.cosine_similarity(others, features[:1]), dim=0), abs=1e-5
    )
    fit = Confidence.of_rows([([1, 600, 700], "a"), ([1, 600, 999], "a"), ([1, 700], "b")], 1)
    assert fit.counts == {1: 3, 600: 2, 700: 2} and fit.profiles["b"] == {700: 1} and 999 not in fit.profiles["a"]


def obj(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = [
    obj(name=SHORT, age={"type": "integer", "minimum": 18, "maximum": 99}),
    obj(mood={"enum": ["glad", "traurig", "\u60b2", None]}, sure={"type": "boolean"}),
    {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 5}, "minItems": 2, "maxItems": 4},
    obj(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    obj(items={"type": "array", "minItems": 1, "maxItems": 2, "items": obj(n=SHORT, ok={"const": True})}),
    {"anyOf": [obj(kind={"const": "a"}, x={"type": "null"}), obj(kind={"const": "b"}, y=SHORT)]},
    obj(home={"$ref": "#/$defs/place"}) | {"$defs": {"place": obj(city=SHORT, zip={"type": ["null", "boolean"]})}},
    {"type": "array", "prefixItems": [SHORT, {"type": "boolean"}], "items": False, "minItems": 2},
    {"type": "object", "properties": {'a "b"': SHORT, "\u00e9": {"enum": [1, 2.5]}}, "additionalProperties": False},
    {"type": "integer", "minimum": 100, "exclusiveMaximum": 900, "multipleOf": 7},
]


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("trained", [None, {"properties": {"other": {}}}])
def test_every_answer_of_an_untuned_model_fits(base_model, monkeypatch, schema, trained):
    monkeypatch.setattr(TrainingInfo, "read", lambda folder: TrainingInfo(schema=trained))
    answers = nanotrain.load(base_model).generate_all(
        sentences(12), schema=schema, temperature=1.5, seed=0, max_new_tokens=230
    )
    assert len(set(answers)) > 1
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema, format_checker=jsonschema.FormatChecker())


def test_a_date_is_in_the_calendar(base_model):
    tokenizer = Pretrained(str(base_model)).tokenizer
    guides = Grammars(tokenizer, [tokenizer.end], None).guides({"type": "string", "format": "date"})
    for year in (1900, 2000, 2023, 2024, 2100):
        for day in ("02-28", "02-29", "02-30", "04-31", "12-31"):
            is_allowed = guides()._matcher.consume_tokens(tokenizer.encode([f'"{year}-{day}"'], [False])[0])
            assert is_allowed == jsonschema.FormatChecker().conforms(f"{year}-{day}", "date")


def test_a_schema_that_cannot_be_kept_to_is_refused(base_model, saved, capsys):
    for schema, problem in [
        ('{"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}', "uniqueItems"),
        ('{"type": "integer", "minimum": 5, "maximum": 4}', "cannot be enforced"),
        ('{"enum": [9007199254740993]}', "Make it text"),
        ('{"type": "string", "pattern": "(?=a)"}', "look-around"),
        ('{"$ref": "#"}', "no value fits"),
        ('{"type": ', "not valid JSON"),
        (None, "remembers no schema"),
    ]:
        given = saved("schema.json", schema) if schema else "auto"
        assert problem in refused(capsys, "generate", "--model", base_model, "--prompt", "A", "--schema", given)


def extractions(count):
    draw, rows = random.Random(0), []
    for _ in range(count):
        slots = {
            key: draw.choice(["cat", "dog"]) for key in draw.sample(["who", "a.b (c)", "whom"], draw.randint(0, 3))
        }
        value = {"kind": draw.choice(["Q", "Z"]), **({"n": 1} if draw.random() < 0.5 else {}), "slots": slots}
        rows.append((" ".join(["the", *slots.values()]), json.dumps(value, separators=(",", ":"))))
    return rows


@pytest.mark.parametrize("spelling", [{"separators": (",", ":")}, {}, {"indent": 2}])
def test_a_trained_model_gives_each_key_once_in_any_order_and_may_leave_out_nulls(base_model, spelling):
    rows = [(prompt, json.dumps(json.loads(text), **spelling)) for prompt, text in extractions(80)]
    derived, tokenizer = schemas.derived(rows), Pretrained(str(base_model)).tokenizer
    slots, grammars = derived["properties"]["slots"], Grammars(tokenizer, [tokenizer.end], derived)
    assert derived["properties"]["kind"]["enum"] == ["Q", "Z"] and slots["properties"]["who"] == {"type": "string"}
    assert derived["required"] == ["kind", "slots"] and list(derived["properties"]) == ["kind", "n", "slots"]
    strict = obj(slots={"$ref": "#/$defs/s"}, n={"type": ["integer", "null"], "minimum": 0}, kind={"type": "string"})
    strict["$defs"] = {"s": obj(**dict.fromkeys(slots["properties"], {"anyOf": [SHORT, {"type": "null"}]}))}  # noqa: RUF024

    def answer(schema, text):
        guide = grammars.guides(schema)()
        is_allowed = guide._matcher.consume_tokens(tokenizer.encode([text], [False])[0])
        return json.loads(guide.finished(text)) if is_allowed and guide._matcher.is_accepting() else None

    for _, text in rows[:15]:
        given = json.loads(text)
        assert answer(derived, text) == answer({"type": "object", "properties": {"n": {}}}, text) == given
        jsonschema.validate(given, schemas.for_other_programs(derived))
        jsonschema.validate(filled := answer(strict, text), strict)
        assert filled == {"n": None} | given | {"slots": dict.fromkeys(slots["properties"]) | given["slots"]}
    twice = json.dumps({"kind": "Q", "slots": {"who": "a", "whom": "b"}}, **spelling)
    assert answer(derived, twice) and not answer(derived, twice.replace("whom", "who"))
    assert not answer(strict, json.dumps({"slots": {}}, **spelling))


def test_keys_that_are_data_stay_open():
    rows = [("", json.dumps({f"name {n}": n, f"other {n}": 0.5})) for n in range(20)]
    assert schemas.derived(rows)["additionalProperties"] == {"type": "number"}
    assert "enum" not in str(schemas.derived([("", json.dumps({"day": f"2024-03-0{n % 2}"})) for n in range(40)]))
    assert schemas.derived([("", "prose"), ("", "{}")]) is None


def test_a_run_on_json_remembers_its_schema_for_evaluate_and_export(base_model, tmp_path, capsys):
    rows = [{"prompt": prompt, "response": text} for prompt, text in extractions(60)]
    data, out = (
        write_rows(tmp_path / "a.jsonl", [row | {"prompt": f"{n} {row['prompt']}"} for n, row in enumerate(rows)]),
        tmp_path / "run",
    )
    run("finetune", "--model", base_model, "--data", data, *TRAINING, "--steps", 60, "--out", out)
    result = nanotrain.evaluate(out, data, schema="auto", out=tmp_path / "b.jsonl")
    whole = [json.loads(line)["prediction"] for line in (tmp_path / "b.jsonl").open()]
    whole = [text for text in whole if text.endswith("}}")]
    assert len(whole) == 60 - result["cut_answers"] > 0 and 0 < result["field_accuracy"]["kind"] < 1
    for text in whole:
        jsonschema.validate(json.loads(text), TrainingInfo.read(out / "final").schema)
    run("export", "--model", out, "--gguf", "--out", tmp_path / "m.gguf")
    assert "--json-schema-file" in capsys.readouterr().err
    jsonschema.validate(json.loads(whole[0]), json.loads((tmp_path / "m.schema.json").read_text()))
