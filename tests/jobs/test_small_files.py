"""What is held out of a small file, which step is the result, what it is shown beside, and going on with a few rows."""

import json
from collections import Counter

import pytest
from commands import assert_same_run, refused, run, sentences, summary, weights, write_rows

import nanotrain
from nanotrain.config import run_record
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.run import stored_rows
from nanotrain.train.objectives.sft import SFT


def labelled(count, seed=0):
    texts = [f"{text} {number}" for number, text in enumerate(sentences(count, seed))]
    return [{"prompt": text, "response": "cat" if "cat" in text.lower() else "dog"} for text in texts]


@pytest.mark.parametrize("count,held_out", [(150, 0), (499, 0), (500, 25)])
def test_a_small_file_is_trained_on_whole(tmp_path, base_model, count, held_out):
    done = nanotrain.finetune(labelled(count), model=base_model, lora=True, steps=1, out=tmp_path)
    assert (done.summary["train_rows"], done.summary["eval_rows"]) == (count - held_out, held_out)


@pytest.mark.parametrize("gaps,result", [([0.1] * 12, 1), ([0.7, -0.5] * 6, 2), ([0.1] * 3, 2), ([9.0] * 3, 1)])
def test_an_earlier_step_wins_only_beyond_noise_or_over_a_failure(tmp_path, base_model, monkeypatch, gaps, result):
    """Row N's loss is 5 before training, 1 after the first step, and after the second more by gaps[N]."""
    seen = []

    def evaluate(self, trainer, examples):
        if (key := sum(weight.sum().item() for weight in trainer.parameters.values())) not in seen:
            seen.append(key)
        losses = [[5, 1, 1 + gaps[example.weight - 2]][seen.index(key)] for example in examples]
        return {"loss": sum(losses) / len(losses)}

    monkeypatch.setattr(SFT, "evaluate", evaluate)
    held_out = [{"prompt": "a", "response": "#" * (number + 1)} for number in range(len(gaps))]
    flags = {"lora": True, "steps": 2, "eval_every": 1, "template": "none"}
    done = nanotrain.finetune(labelled(20), eval_data=held_out, model=base_model, out=tmp_path, **flags)
    assert (done.summary["best_step"], done.summary["result_step"]) == (1, result)
    saved = weights(tmp_path / f"checkpoints/step-{result}")
    assert all(tensor.equal(saved[name]) for name, tensor in weights(done.final).items())


def test_a_run_ends_beside_the_untuned_model_and_the_commonest_answer(tmp_path, base_model, capsys):
    rows, held_out = labelled(100), labelled(40, seed=1)
    done = nanotrain.finetune(rows, eval_data=held_out, model=base_model, lr=3e-3, steps=40, out=tmp_path)
    ((commonest, _),) = Counter(row["response"] for row in rows).most_common(1)
    right, ending = (
        sum(row["response"] == commonest for row in held_out),
        capsys.readouterr().err.split("held-out rows:")[-1],
    )
    scored = nanotrain.evaluate(done, held_out, answers=True)
    assert done.summary["commonest_accuracy"] == right / 40 and scored["right_rows"] > 0
    assert done.summary["result_accuracy_interval"] == scored["accuracy_interval"]
    assert all(f"({count} of 40;" in ending for count in (0, right, scored["right_rows"]))


def test_compare_scores_runs_on_one_file(tmp_path, base_model, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, steps in (("untrained", 1), ("a", 40), ("b", 40)):
        nanotrain.finetune(labelled(100), model=base_model, lr=3e-3 if steps > 1 else 1e-6, steps=steps, out=name)
    (tmp_path / "untrained/final/confidence.json").unlink()  # or it would guess among the labels
    prose = [row | {"response": " ".join(sentences(3, n))} for n, row in enumerate(labelled(20))]
    for rows, verdicts in ((labelled(40, seed=1), [True, False, False]), (prose, [False, True, True])):
        capsys.readouterr()
        run("compare", "untrained", "a", "b", "--json", "--data", write_rows(tmp_path / "test.jsonl", rows))
        found = [each["data"] for each in json.loads(capsys.readouterr().out)["runs"]]
        assert [each["beyond_noise"] for each in found] == verdicts
        assert found[1].items() >= nanotrain.evaluate("a", "test.jsonl", answers=rows is not prose).items()
    nanotrain.finetune(labelled(100), model=base_model, stop_after_minutes=1e-9, out="stopped")
    run("compare", "untrained", "a", "stopped", "--data", "test.jsonl")
    assert "beyond noise" in capsys.readouterr().out


def _trained_on(out):
    tokenizer = Pretrained(str(out)).tokenizer
    rows = stored_rows.read_rows(out, run_record.read(out), tokenizer)
    return [tokenizer.decode(d.at(index).rows[0].tokens) for d in rows.training for index in range(len(d))]


def test_a_few_corrected_rows_get_old_ones_beside_them(tmp_path, base_model, capsys):
    rows = labelled(60)
    first = nanotrain.finetune(rows, model=base_model, lora=True, steps=2, out=tmp_path / "first")
    corrected = write_rows(
        tmp_path / "new.jsonl", [{"prompt": f"{r['prompt'].upper()} ", "response": "hill"} for r in rows[:5]]
    )
    flags = ["finetune", "--lora", "--model", first.out, "--data", corrected, "--steps", 3]
    run(*flags, "--out", tmp_path / "whole")
    assert len(_trained_on(tmp_path / "whole")) == summary(tmp_path / "whole")["train_rows"] == 25
    assert Pretrained(str(tmp_path / "whole")).info.labels == ("cat", "dog", "hill")
    run(*flags, "--stop-after-minutes", 1e-9, "--out", tmp_path / "stopped")
    run(*flags, "--out", tmp_path / "stopped")
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")

    run(*flags, "--old-rows", 1000, "--eval-fraction", 0.4, "--out", tmp_path / "all")
    texts = _trained_on(tmp_path / "all")
    assert len(texts) == 60 and summary(tmp_path / "all")["eval_rows"] == 2  # of the new ones alone
    assert [sum(f"\n{row['prompt']}\n" in text for text in texts) for row in rows] == [0] * 5 + [1] * 55
    assert "--system" in refused(capsys, *flags, "--old-rows", 9, "--system", "Sort.", "--out", tmp_path / "other")
    run(*flags, "--prompt-format", "Sort: {prompt}", "--out", tmp_path / "other")
    assert len(_trained_on(tmp_path / "other")) == 5 and "may forget" in capsys.readouterr().err
    run(*flags, "--old-rows", 0, "--out", tmp_path / "none")
    assert len(_trained_on(tmp_path / "none")) == 5


def test_rows_that_were_removed_from_the_file_do_not_come_back(tmp_path, base_model):
    first = nanotrain.finetune(labelled(60), model=base_model, lora=True, steps=1, out=tmp_path / "first")
    done = nanotrain.finetune(labelled(60)[10:], model=first, lora=True, steps=1, out=tmp_path / "second")
    assert done.summary["train_rows"] == 50
