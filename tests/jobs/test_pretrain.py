import json

import pytest
import tokenizers
import torch
import transformers
from commands import metrics, refused, run, sentences, summary, weights, write_rows, write_shape, write_text
from shared_data import real_model
from tiny import load_ours, load_theirs, packed, their_logits

from nanotrain.config import recipes
from nanotrain.config.resolve import resolve
from nanotrain.config.settings import Finetune, Pretrain
from nanotrain.data.tokenizer.tokenizer import tokenizer_in
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.shape import recipe_shape

HARD_TEXTS = [
    "یہ ایک جملہ ہے۔",
    "这是一个句子。",
    "👩🏽‍🚀 🇵🇰",
    "a   b    \n\n\t c  ",
    "It's 12345, café ; don't .",
    "\0\x7f",
]


def assert_transformers_agrees(final):
    ours, theirs = tokenizer_in(final, "final"), transformers.AutoTokenizer.from_pretrained(final)
    for text in [*HARD_TEXTS, *sentences(3)]:
        ids = ours.encode([text], [True])[0]
        assert theirs(text).input_ids == ids
        assert ours.decode(ids) == theirs.decode(ids) == text
    assert theirs("cafe\u0301").input_ids == ours.encode(["cafe\u0301"], [True])[0]
    model, documents = load_theirs(final), [torch.tensor(theirs(" ".join(sentences(2))).input_ids)]
    assert theirs.eos_token_id == ours.end == model.generation_config.eos_token_id
    assert len(theirs) == ours.size <= model.config.vocab_size
    logits = load_ours(final)[0].logits(packed(documents))
    torch.testing.assert_close(logits, their_logits(model, documents), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.usefixtures("plots")
def test_a_run_learns_and_leaves_what_transformers_loads(tmp_path, pretraining, family):
    write_shape(
        tmp_path / "shape.json", model_type=family, num_key_value_heads=1, tie_word_embeddings=family == "qwen2"
    )
    out = tmp_path / "out"
    run("pretrain", *pretraining, "--steps", 40, "--eval-every", 20, "--log-every", 15, "--out", out)
    assert_transformers_agrees(out / "final")
    assert_transformers_agrees(out / "checkpoints" / "step-40")
    lines = metrics(out)
    assert [line["step"] for line in lines] == [15, 20, 30, 40]
    assert set(lines[0]) == {"step", "tokens", "loss", "lr", "grad_norm", "tokens_per_s", "eval_loss"}
    assert lines[-1]["eval_loss"] < lines[1]["eval_loss"] < 5.5
    assert (summary(out)["tokens"], summary(out)["final_loss"]) == (40 * 4 * 32, lines[-1]["loss"])
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("form", ["file", "pair", "hub"])
@pytest.mark.one_in(5)
def test_an_existing_tokenizer(tmp_path, pretraining, family, form):
    write_shape(tmp_path / "shape.json", model_type=family)
    careless = tokenizers.Tokenizer(tokenizers.models.BPE())  # no decoder, and only the bytes that it saw
    careless.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    careless.train_from_iterator(sentences(50), tokenizers.trainers.BpeTrainer(special_tokens=["</s>"]))
    careless.save(str(tmp_path / "mine.json"))
    careless.model.save(str(tmp_path), "mine")
    name = {"file": tmp_path / "mine.json", "pair": tmp_path / "mine-vocab.json"}.get(form)
    name = name or real_model("HuggingFaceTB/SmolLM2-135M", weights=False)
    run("pretrain", *pretraining, "--tokenizer", name, "--out", tmp_path / "out")
    assert_transformers_agrees(tmp_path / "out" / "final")


def test_accumulation_and_pass_size_change_rounding_only(tmp_path, pretraining):
    ways = {"8x1": (8, 1, 256), "4x2": (4, 2, 256), "small passes": (4, 2, 64)}
    for name, (batch, accumulated, tokens) in ways.items():
        flags = ["--batch-size", batch, "--grad-accum", accumulated, "--pass-tokens", tokens, "--precision", "fp32"]
        run("pretrain", *pretraining, *flags, "--out", tmp_path / name)
    whole, halves, small = (weights(tmp_path / name / "final") for name in ways)
    torch.testing.assert_close(halves, whole, atol=0, rtol=0)
    torch.testing.assert_close(small, whole, atol=2e-5, rtol=0)


def test_a_prepared_folder_gives_the_same_run(tmp_path, pretraining):
    run("prepare", *pretraining[:4], "--out", tmp_path / "prepared")
    run("pretrain", *pretraining, "--out", tmp_path / "direct")
    run("pretrain", *pretraining[2:], "--data", tmp_path / "prepared", "--out", tmp_path / "after")
    torch.testing.assert_close(weights(tmp_path / "after/final"), weights(tmp_path / "direct/final"), atol=0, rtol=0)


def test_training_goes_on_from_a_model(tmp_path, base_model):
    run(
        "pretrain",
        "--model",
        base_model,
        "--data",
        write_text(tmp_path / "a.txt"),
        "--steps",
        2,
        "--out",
        tmp_path / "o",
    )
    assert metrics(tmp_path / "o")[0]["loss"] < summary(base_model.parent)["final_loss"] + 1


def test_no_arguments_trains_on_the_standard_library(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run("pretrain", "--steps", 2)
    assert summary(tmp_path / "runs" / "python-stdlib")["sources"][0]["tokens"] > 1_000_000
    assert "Sample:\nclass " in capsys.readouterr().err


@pytest.mark.parametrize("name,parameters", [("qwen2-19m", 19_128_960), ("llama-465k", 465_504)])
def test_the_reference_shapes(name, parameters):
    assert sum(parameter.numel() for parameter in model_folder.on_meta(recipe_shape(name)).parameters()) == parameters


@pytest.mark.parametrize("name", recipes.built_in())
def test_flags_override_every_built_in_recipe(name):
    kind = Pretrain if isinstance(recipes.read(name).get("model"), dict) else Finetune
    settings = resolve(kind, {"recipe": name, "data": ("mine.txt",), "tokens": 5})
    assert (settings.data, settings.steps, settings.epochs, settings.tokens) == (("mine.txt",), None, None, 5)


def test_a_recipes_fp16_adapts_on_a_cpu(tmp_path, capsys):
    text = write_text(tmp_path / "a.txt")
    flags = ["--data", text, "--tokens", "1k", "--batch-size", 2, "--device", "cpu", "--out", tmp_path / "out"]
    run("pretrain", "--recipe", "llama-465k", *flags)
    assert "fp16 is for GPUs" in capsys.readouterr().err
    assert (summary(tmp_path / "out")["steps"], summary(tmp_path / "out")["parameters"]) == (2, 465_504)


def test_a_dry_run_shows_examples_and_writes_nothing(tmp_path, pretraining, capsys):
    run("pretrain", *pretraining, "--dry-run", "--out", tmp_path / "out")
    printed = capsys.readouterr().err
    assert "Example 2" in printed and "Lengths in tokens" in printed and "Memory" in printed
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "files,flags,message",
    [
        ({}, "--data missing.txt", "no file or folder missing.txt"),
        ({"empty.txt": ""}, "--data empty.txt", "empty.txt holds no text"),
        ({"blank.jsonl": '{"text": " "}'}, "--data text.txt blank.jsonl", "blank.jsonl holds no text"),
        ({}, "--data *.none", "holds no data files"),
        ({"short.txt": "Too short."}, "--data short.txt", "shorter than one window"),
        ({"a.jsonl": '{"body": "x", "id": 1}'}, "--data a.jsonl", "columns found are: body, id"),
        ({}, "--data text.txt ./text.txt", "named twice"),
        ({}, "--data text.txt@0", "must be a positive number"),
        ({"b.txt": "b"}, "--data text.txt@2 b.txt", "only some sources have a weight"),
        ({"r.toml": "learning_rate = 1"}, "--recipe r.toml", "unknown key 'learning_rate'"),
        ({"r.toml": "batchsize = 1"}, "--recipe r.toml", "Did you mean batch_size"),
        ({"r.toml": "steps = 'many'"}, "--recipe r.toml", "must be a whole number"),
        ({"r.toml": "steps = "}, "--recipe r.toml", "not valid TOML"),
        ({"r.toml": "version = 2"}, "--recipe r.toml", "Upgrade"),
        ({}, "--recipe qwen", "one of: llama-465k"),
        ({}, "--steps 1 --epochs 1", "Give one"),
        ({}, "--lr nan", "--lr is nan"),
        ({}, "--batch-size 0", "must be above 0"),
        ({}, "--vocab-size 100", "cannot hold every byte"),
        ({}, "--precision fp16 --device cpu", "fp16 is for GPUs"),
        ({}, "--device cuda:63", "finds no device"),
        ({}, "--tokenizer none.json", "no tokenizer file"),
    ],
)
def test_mistakes_get_one_message(tmp_path, monkeypatch, capsys, files, flags, message):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path / "text.txt")
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    data = [] if "--data" in flags else ["--data", "text.txt"]
    assert message in refused(capsys, "pretrain", *flags.split(), *data)


def test_mistakes_in_a_shape(tmp_path, pretraining, capsys):
    write_shape(tmp_path / "shape.json", num_attention_heads=3)
    assert "(3) must divide hidden_size (32)" in refused(capsys, "pretrain", *pretraining, "--out", tmp_path / "out")
    table = recipes.read("llama-465k")["model"] | {"num_kv_heads": 2}
    (tmp_path / "r.toml").write_text("[model]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in table.items()))
    message = refused(capsys, "pretrain", "--recipe", tmp_path / "r.toml", *pretraining[:2])
    assert "Did you mean num_key_value_heads" in message


def test_repeated_documents_and_overlap_are_counted(tmp_path, pretraining, capsys):
    texts = [{"text": text} for text in sentences(30)]
    data, held = write_rows(tmp_path / "a.jsonl", texts + texts[:3]), write_rows(tmp_path / "b.jsonl", texts[:2])
    run("pretrain", "--data", data, "--eval-data", held, *pretraining[2:], "--dry-run")
    printed = capsys.readouterr().err
    assert "3 document(s) repeat" in printed and "2 held-out document(s) are also in" in printed


def test_preparing_with_another_tokenizer_keeps_what_was_there(tmp_path, pretraining):
    folder, out = tmp_path / "prepared", tmp_path / "out"
    run("prepare", *pretraining[:4], "--out", folder)
    run("pretrain", "--data", folder, *pretraining[2:], "--stop-after-minutes", 1e-9, "--out", out)
    run("prepare", *pretraining[:4], "--vocab-size", 280, "--out", folder)
    run("pretrain", "--data", *folder.glob("earlier-*"), *pretraining[2:], "--out", out)
    assert summary(out)["steps"] == 6


def test_bare_uint32_ids_are_not_taken_for_uint16(tmp_path, base_model, capsys):
    torch.randint(300, (1000,), dtype=torch.int32).numpy().tofile(tmp_path / "a.bin")
    assert "uint32" in refused(capsys, "pretrain", "--data", tmp_path / "a.bin", "--tokenizer", base_model, "--dry-run")
