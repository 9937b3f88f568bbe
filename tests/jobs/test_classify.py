"""finetune --classify: a plain decoder that answers with a label, here and in other programs."""

import json
import random
import shutil

import numpy as np
import peft
import pytest
import tokenizer_kinds
import torch
import transformers
from commands import assert_same_run, refused, run, sentences, summary, write_rows
from sklearn.linear_model import LogisticRegression
from tiny import VARIANTS, load_theirs, random_model

import nanotrain
from nanotrain.data.tokenizer import labels as label_tokens
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.train.objectives import classify

LABELS = {"cat": "a cat", "dog": "Hund/犬", "hill": "e", "mat": "floor_mat"}  # by the word that tells each


def labelled(count, seed=0, labels=LABELS):
    draw, rows = random.Random(seed), []
    for word in draw.choices(list(labels), k=count):
        words = [word, word, *draw.choices(["the", "a", "sat", "ran", "on", "red", "old"], k=draw.randint(1, 6))]
        rows.append({"prompt": " ".join(draw.sample(words, len(words))), "response": labels[word]})
    return rows


def their_answers(model, folder, rows):
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        written = model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :].tolist()
        assert written[1:] == [tokenizer.eos_token_id]
        found.append(tokenizer.decode(written[:1]))
    return found


@pytest.fixture
def classifying(tmp_path, base_model):
    return ["--classify", "--model", base_model, "--data", write_rows(tmp_path / "rows.jsonl", labelled(120))]


@pytest.mark.parametrize("variant", [name for name in VARIANTS if not name.startswith(("gemma4", "olmo"))])
@pytest.mark.one_in(3)
def test_every_family_answers_with_one_token_in_transformers(tmp_path, variant):
    is_spm = variant in ("mistral", "gemma3", "phi3")
    tokenizer = tokenizer_kinds.sentencepiece_like("prepend") if is_spm else tokenizer_kinds.byte_level()
    random_model(variant, vocab_size=tokenizer.size).save_pretrained(tmp_path / "model")
    tokenizer.save(tmp_path / "model")
    rows = labelled(16, seed=1)
    done = nanotrain.finetune(
        labelled(120), eval_data=rows, model=tmp_path / "model", classify=True, epochs=1, out=tmp_path / "run"
    )
    assert done.summary["initial_eval_accuracy"] > 0.8  # the fitted head came through the pooling layer
    ours = nanotrain.load(done).generate_all(rows)
    assert their_answers(load_theirs(done.final), done.final, rows) == ours
    scored = nanotrain.evaluate(done, rows, answers=True)
    assert scored["accuracy"] == pytest.approx(done.summary["result_eval_accuracy"])
    assert scored["loss"] == pytest.approx(done.summary["result_eval_loss"], abs=0.02)  # over all tokens, and labels


@pytest.mark.parametrize("variant", ["gemma4", "olmo2"])
def test_a_family_that_cannot_pool_is_refused(tmp_path, classifying, capsys, variant):
    random_model(variant, vocab_size=320, vocab_size_per_layer_input=320).save_pretrained(tmp_path / "model")
    tokenizer_kinds.byte_level().save(tmp_path / "model")
    assert "--lora" in refused(capsys, "finetune", *classifying, "--model", tmp_path / "model", "--out", tmp_path / "a")


def test_the_solver_finds_what_scikit_learn_does():
    features, classes = torch.randn(300, 6), torch.randint(3, (300,))
    features = torch.linalg.qr(features - features.mean(0)).Q * 50**0.5  # white already, and of length 1
    features[:, 0] += 0.01 * classes
    weight, bias = classify.logistic_regression(features, classes, 3)
    centred = features - features.mean(0)
    expected = LogisticRegression(C=1 / classify.PENALTY, tol=1e-8).fit(centred, classes).predict_proba(centred)
    np.testing.assert_allclose((centred @ weight.T + bias).softmax(1), expected, atol=5e-3)


@pytest.mark.parametrize("kind", ["byte_level", "gemma_like", "sentencepiece_like"])
def test_labels_are_one_token_each_and_text_keeps_its_ids(kind):
    old = getattr(tokenizer_kinds, kind)(*{"gemma_like": [[]], "sentencepiece_like": ["metaspace"]}.get(kind, []))
    names = ["cat", "at", "two words", "日本 語", "a\nb", "1", "{{ x }}", "\U0001f600"]
    new, texts = label_tokens.with_labels(old, names, ""), [*sentences(20), *names, "concatenate"]
    assert [new.decode([label_tokens.label_id(new, name)]) for name in names] == names
    assert new.encode(texts[:20], [True] * 20) == old.encode(texts[:20], [True] * 20)
    assert [new.decode(ids).strip() for ids in new.encode(texts, [True] * len(texts))] == texts
    assert old.special.items() <= new.special.items()


def test_it_resumes_exactly_without_its_data_and_a_checkpoint_opens_in_peft(tmp_path, classifying):
    run("finetune", *classifying, "--steps", 5, "--out", tmp_path / "whole")
    run("finetune", *classifying, "--steps", 5, "--stop-after-minutes", 1e-9, "--out", tmp_path / "run")
    checkpoint, rows = tmp_path / "run/checkpoints/step-1", labelled(6, seed=1)
    theirs = peft.PeftModel.from_pretrained(load_theirs(tmp_path / "run/base"), checkpoint).eval()
    theirs.generation_config.eos_token_id = Pretrained(str(checkpoint)).tokenizer.end
    assert their_answers(theirs, checkpoint, rows) == nanotrain.load(checkpoint).generate_all(rows)
    shutil.copytree(tmp_path / "run", tmp_path / "damaged")
    (tmp_path / "damaged/checkpoints/step-1/optimizer.safetensors").write_bytes(b"")
    (tmp_path / "rows.jsonl").unlink()
    for name in ("run", "damaged"):
        run("finetune", "--out", tmp_path / name)
        assert_same_run(tmp_path / name, tmp_path / "whole")


def test_a_checkpoint_keeps_to_its_own_base(tmp_path, classifying, capsys):
    run("finetune", *classifying, "--steps", 1, "--out", tmp_path / "run")
    expected = nanotrain.evaluate(tmp_path / "run/checkpoints/step-1", labelled(9))["loss"]
    shutil.copytree(tmp_path / "run/checkpoints/step-1", tmp_path / "copy")
    (tmp_path / "run").rename(tmp_path / "moved")
    write_rows(tmp_path / "rows.jsonl", labelled(20, labels={word: f"{label}!" for word, label in LABELS.items()}))
    run("finetune", *classifying, "--steps", 1, "--out", tmp_path / "run")
    assert nanotrain.evaluate(tmp_path / "moved/checkpoints/step-1", labelled(9))["loss"] == expected
    assert "have changed" in refused(capsys, "generate", "--model", tmp_path / "copy", "--prompt", "cat")


def test_it_starts_from_an_adapter_and_a_pipeline_does_not_sample(tmp_path, classifying, finetuning):
    run("finetune", *finetuning, "--out", tmp_path / "first")
    run("finetune", *classifying, "--model", tmp_path / "first", "--steps", 1, "--out", tmp_path / "run")
    chats = [[{"role": "user", "content": text}] for text in sentences(20)]
    found = transformers.pipeline("text-generation", tmp_path / "run/final")(chats)
    assert [each[0]["generated_text"][-1]["content"] for each in found] == nanotrain.load(
        tmp_path / "run"
    ).generate_all(chats)


def test_held_out_rows_add_no_label(tmp_path, classifying, capsys):
    held_out = write_rows(tmp_path / "test.jsonl", labelled(3, labels={"cat": "legal"}))
    assert "'legal'" in refused(capsys, "finetune", *classifying, "--eval-data", held_out, "--out", tmp_path / "run")


def test_more_labels_than_the_values_have_room_for(tmp_path, base_model):
    words = ["cat", "dog", "sat", "ran", "mat", "hill", "red", "old", "saw", "under"]
    rows = [{"prompt": f"{a} {b}", "response": f"{a}-{b}"} for a in words for b in words if a < b]
    done = nanotrain.finetune(rows * 3, model=base_model, classify=True, epochs=2, out=tmp_path / "run")
    assert len(rows) > 32 and nanotrain.evaluate(done, rows, choices="auto")["accuracy"] > 0.9


def test_it_goes_on_with_a_new_label_and_keeps_the_old_ones(tmp_path, classifying, capsys):
    run("finetune", *classifying, "--epochs", 1, "--out", tmp_path / "first")
    new = write_rows(tmp_path / "new.jsonl", labelled(12, labels={"quickly": "speed"}))
    flags = ["--model", tmp_path / "first", "--data", new, "--epochs", 1, "--out", tmp_path / "second"]
    assert "--classify" in refused(capsys, "finetune", *flags, "--lora")
    assert LABELS["dog"] in refused(capsys, "finetune", *flags, "--classify", "--old-rows", 0)
    run("finetune", *flags, "--classify")
    rows = labelled(40, seed=1, labels=LABELS | {"quickly": "speed"})
    assert nanotrain.evaluate(tmp_path / "second", rows, choices="auto")["accuracy"] > 0.9


def test_earlier_turns_do_not_sway_an_answer(tmp_path, classifying):
    run("finetune", *classifying, "--epochs", 1, "--out", tmp_path / "run")
    earlier = [{"role": "user", "content": "cat " * 30}, {"role": "assistant", "content": "a cat"}]
    assert nanotrain.generate(tmp_path / "run", [*earlier, {"role": "user", "content": "old dog dog"}]) == LABELS["dog"]


def test_a_dry_run_a_time_limit_and_overwrite(tmp_path, classifying, capsys):
    out = ["--out", tmp_path / "run"]
    run("finetune", *classifying, *out, "--dry-run")
    assert "<|label|>[[" in capsys.readouterr().err and not (tmp_path / "run").exists()
    run("finetune", *classifying, *out, "--minutes", 0.01)
    assert json.loads((tmp_path / "run/final/config.json").read_text())["num_hidden_layers"] == 2
    run("finetune", *classifying[1:], *out, "--lora", "--steps", 1, "--overwrite")
    assert "--classify" in capsys.readouterr().err and not (tmp_path / "run/base").exists()
    assert summary(tmp_path / "run")["settings"]["objective"] == "sft"


def test_a_folder_of_the_users_own_is_not_replaced(tmp_path, classifying, capsys, saved):
    mine = saved("run/base/notes.txt", "mine")
    assert "base" in refused(capsys, "finetune", *classifying, "--out", tmp_path / "run")
    assert mine.read_text() == "mine"


def _chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


@pytest.mark.parametrize(
    "rows,flags,cause",
    [
        ([{"prompt": text, "response": "same"} for text in sentences(9)], [], "--response-column"),
        ([{"prompt": "a", "response": text} for text in sentences(9)], [], "--response-column"),
        ([{"prompt": "a", "response": "long " * 30}], [], "line 1"),
        ([{"text": text} for text in sentences(9)], [], "--response-column"),
        ([_chat("a", "x", "b", "y")] * 4, [], "several turns"),
        (labelled(9, labels={"cat": "<|endoftext|>", "dog": "dog"}), [], "<|endoftext|>"),
        (labelled(9, labels={"cat": "A  b", "dog": "a b"}), [], "case or spacing"),
        (labelled(20), ["--old-rows", 3], "no run"),
        (labelled(20), ["--template", "chatml"], "--template"),
        (labelled(20), ["--objective", "dpo"], "dpo"),
        (labelled(20), ["--reward", "exact_match"], "--reward"),
    ],
)
def test_what_is_no_classification_is_refused(tmp_path, classifying, capsys, rows, flags, cause):
    write_rows(tmp_path / "rows.jsonl", rows)
    assert cause in refused(capsys, "finetune", *classifying, *flags, "--out", tmp_path / "run")
