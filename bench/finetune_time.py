"""A whole LoRA run on Dolly, from starting Python to the saved adapter: ours beside TRL's. peft scores both.

The two processes take turns of a few seconds, so that a machine whose speed drifts treats them alike.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
LENGTH = 768
FLAGS = (
    f"--lora --template instruction --epochs 1 --batch-size 4 --grad-accum 4 --seq-len {LENGTH} --lr 1e-3 --warmup 1 "
    "--schedule cosine --weight-decay 0 --lora-rank 16 --lora-alpha 32 --lora-dropout 0.05 --eval-fraction 0 "
    "--device cpu"
)
TURN_SECONDS = {"nanotrain": 1, "TRL": 4}  # unequal, so that both runs span much the same time


def _examples(lines: list[bytes]) -> list[dict[str, str]]:
    def example(row: dict[str, str]) -> dict[str, str]:
        context = f"### Context:\n{row['context'].strip()}\n\n" if row["context"].strip() else ""
        prompt = f"### Instruction:\n{row['instruction'].strip()}\n\n{context}### Response:\n"
        return {"prompt": prompt, "completion": row["response"].strip()}

    return [example(json.loads(line)) for line in lines]


def train_with_trl(model: str, data: str, out: str, precision: str) -> None:
    import datasets
    import peft
    import trl

    config = trl.SFTConfig(
        out,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        max_length=LENGTH,
        learning_rate=1e-3,
        warmup_steps=1,
        lr_scheduler_type="cosine",
        gradient_checkpointing=False,
        bf16=precision == "bf16",
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    rows = datasets.Dataset.from_list(_examples(Path(data).read_bytes().splitlines()))
    trainer = trl.SFTTrainer(model, config, train_dataset=rows, peft_config=lora)
    trainer.train()
    assert not trainer.model.is_gradient_checkpointing, "TRL recomputed, which is unfair to it"
    trainer.save_model(f"{out}/final")


def _by_turns(commands: dict[str, list[str]]) -> dict[str, dict[str, float]]:
    """Each command's running time and peak memory."""
    running: dict[str, subprocess.Popen[bytes]] = {}
    results = {name: {"seconds": 0.0} for name in commands}
    try:
        while waiting := [name for name in commands if "peak_mb" not in results[name]]:
            for name in waiting:
                started = time.perf_counter()
                if name not in running:
                    running[name] = subprocess.Popen(commands[name], cwd=ROOT, stdout=sys.stderr)
                pid, ended = running[name].pid, 0
                os.kill(pid, signal.SIGCONT)
                while not ended and time.perf_counter() < started + TURN_SECONDS[name]:
                    time.sleep(0.05)
                    ended, status, usage = os.wait4(pid, os.WNOHANG)
                results[name]["seconds"] += time.perf_counter() - started
                if not ended:
                    os.kill(pid, signal.SIGSTOP)
                    continue
                running[name].returncode = os.waitstatus_to_exitcode(status)
                if status:
                    sys.exit(f"error: {name} ended with status {running[name].returncode}.")
                results[name]["peak_mb"] = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    finally:
        for process in running.values():
            process.kill()
    return results


def _response_loss(base: str, adapter: Path, examples: list[dict[str, str]]) -> float:
    import peft
    import torch
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model, nats, count = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().eval(), 0.0, 0
    for example in examples:
        prompt = tokenizer.encode(example["prompt"])
        response = [*tokenizer.encode(example["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        if len(prompt + response) <= LENGTH:
            with torch.no_grad():
                logits = model(torch.tensor([prompt + response[:-1]]), logits_to_keep=len(response)).logits[0]
            nats += torch.nn.functional.cross_entropy(logits, torch.tensor(response), reduction="sum").item()
            count += len(response)
    return nats / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dolly", type=Path, help="databricks-dolly-15k.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="TRL takes bf16 as autocast")
    parser.add_argument("--rows", type=int, default=256, help="to train on, from the first")
    parser.add_argument("--score-from", type=int, default=14_000, help="the first of the 100 rows that are scored")
    arguments = parser.parse_args()
    if not arguments.dolly.is_file():
        parser.error(f"{arguments.dolly} is no file")
    lines = arguments.dolly.read_bytes().splitlines()
    scored = _examples(lines[arguments.score_from :][:100])
    if not scored:
        parser.error(f"{arguments.dolly} ends before --score-from {arguments.score_from}")
    model = os.path.abspath(arguments.model) if os.path.exists(arguments.model) else arguments.model
    with tempfile.TemporaryDirectory() as scratch:
        data, precision = f"{scratch}/rows.jsonl", arguments.precision
        Path(data).write_bytes(b"\n".join(lines[: arguments.rows]))
        ours = ["--model", model, "--data", data, "--out", f"{scratch}/nanotrain", "--precision", precision]
        theirs = "import sys; from bench.finetune_time import train_with_trl; train_with_trl(*sys.argv[1:])"
        results = _by_turns(
            {
                "nanotrain": [sys.executable, "-m", "nanotrain.finetune", *ours, *FLAGS.split()],
                "TRL": [sys.executable, "-c", theirs, model, data, f"{scratch}/TRL", precision],
            }
        )
        for name, result in results.items():
            result["loss"] = _response_loss(model, Path(scratch, name, "final"), scored)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
