"""The benchmark runs and counts correctly. How fast anything is, no test asks."""

import json
import shutil
import subprocess
import sys

import commands
import pytest
from shared_data import ROOT

from bench import step_time
from bench.shapes import SHAPES


@pytest.mark.parametrize(
    "name,parameters,full_rate",
    [
        ("qwen2-19m", 19_128_960, 5580),
        ("llama-465k", 465_504, 233_000),
        ("smollm2-lora", 134_515_008 + 4_884_480, 1160),
        ("pythia-lora", 405_334_016 + 2_359_296, 478),
    ],
)
def test_shapes_and_their_tokens_a_second_at_720_gflops(name, parameters, full_rate):
    assert name in step_time.SHAPES
    assert sum(parameter.numel() for parameter in SHAPES[name].on_meta().parameters()) == parameters
    assert 720e9 / SHAPES[name].flops_per_token() == pytest.approx(full_rate, rel=0.005)


@pytest.mark.slow
def test_one_json_object_with_a_peer_and_a_profile():
    flags = "--shape llama-465k --precision fp32 --batch-size 2 --seconds 1 --rounds 1 --peers stock --profile --json"
    done = subprocess.run([sys.executable, ROOT / "bench/step_time.py", *flags.split()], stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    for row in (report, report["peers"]["transformers stock, fp32"]):
        assert row["tokens_per_s"] * row["step_ms"] == pytest.approx(2 * 256 * 1000)
        assert row["mfu"] > 0 and row["peak_mb"] > 0
    assert {row["op"]: row["calls"] for row in report["profile"]}["attention_backward"] == 4
    assert report["backend"] != "reference"
    stock = report["peers"]["transformers stock, fp32"]
    assert stock["lead"] == pytest.approx(stock["step_ms"] / report["step_ms"])  # one round, so of the same steps


@pytest.mark.slow
def test_a_whole_fine_tune_beside_trl(tmp_path, base_model, capsys):
    rows = [{"instruction": f"Count to {n}.", "context": "", "response": "one two three"} for n in range(40)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = shutil.copytree(base_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 768}))
    flags = [data, "--model", model, "--rows", "32", "--score-from", "32"]
    done = subprocess.run([sys.executable, ROOT / "bench/finetune_time.py", *flags], stdout=subprocess.PIPE)
    ours, trl = json.loads(done.stdout).values()
    capsys.readouterr()
    commands.run("evaluate", "--model", model, "--data", data, "--template", "instruction", "--json")
    assert ours["loss"] > 0 and max(ours["loss"], trl["loss"]) < json.loads(capsys.readouterr().out)["loss"] - 0.1
    assert min(ours["seconds"], trl["seconds"], ours["peak_mb"], trl["peak_mb"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_an_objective_beside_trl(tmp_path, base_model, objective):
    rows = [{"prompt": text, "chosen": "The cat.", "rejected": "The dog."} for text in commands.sentences(16)]
    pairs = commands.write_rows(tmp_path / "pairs.jsonl", rows)
    flags = [objective, pairs, "--model", base_model, "--rows", "16", "--test", pairs]
    done = subprocess.run([sys.executable, ROOT / "bench/objective_time.py", *flags], stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    assert report.keys() == {"nanotrain", "TRL"} and all(run["seconds"] > 0 for run in report.values())
    assert objective == "grpo" or all(run["pair_accuracy"] == 1 for run in report.values())


@pytest.mark.slow
def test_steps_with_and_without_sharing(tmp_path, base_model):
    lines = [f"{text},the_label_of_{n % 7}" for n, text in enumerate(commands.sentences(40))]
    (data := tmp_path / "train.csv").write_text("\n".join(["text,category", *lines]))
    flags = [data, "--banking77", "labels", "--model", base_model, "--steps", "2"]
    done = subprocess.run([sys.executable, ROOT / "bench/sharing_time.py", *flags], stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    assert report["fewer_tokens"] > 2 and report["speed_up"] == report["without_sharing"] / report["seconds_a_step"]


@pytest.mark.slow
def test_decoding_beside_transformers(base_model):
    flags = [base_model, "--prompts", "5", "--new-tokens", "6", "--rounds", "1", "--json"]
    done = subprocess.run([sys.executable, ROOT / "bench/decode_rate.py", *flags], stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    assert report.keys() == {"batch", "single"}
    for rates in report.values():
        assert rates["lead"] == rates["nanotrain"] / max(rates["transformers, fp32"], rates["transformers, bf16"]) > 0
