"""A whole LoRA run, from starting Python to the saved adapter: ours beside TRL's. peft scores both."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from bench import banking77  # noqa: E402
from bench.timing import commands_by_turns  # noqa: E402

LENGTH = 768
FLAGS = (
    f"--lora --epochs 1 --batch-size 4 --grad-accum 4 --seq-len {LENGTH} --lr 1e-3 --warmup 1 "
    "--schedule cosine --weight-decay 0 --lora-rank 16 --lora-alpha 32 --lora-dropout 0.05 --eval-fraction 0 "
    "--device cpu"
)
Row = dict[str, Any]


class Job(NamedTuple):
    model: str
    template: str
    score_from: int
    trl_turn: int  # seconds, to our one, so that both runs span much the same time
    trl_batch: int  # rows in a pass, of a step's 16; long rows go singly, which spares TRL memory and padding


JOBS = {
    "dolly": Job("HuggingFaceTB/SmolLM2-135M", "instruction", 14_000, 4, 4),
    "banking77": Job("HuggingFaceTB/SmolLM2-135M-Instruct", "chat", 9_000, 20, 1),
}


def _as_trl_takes_it(row: Row) -> Row:
    if "instruction" not in row:
        return row
    context = f"### Context:\n{row['context'].strip()}\n\n" if row["context"].strip() else ""
    prompt = f"### Instruction:\n{row['instruction'].strip()}\n\n{context}### Response:\n"
    return {"prompt": prompt, "completion": row["response"].strip()}


def _json_lines(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def train_with_trl(model: str, data: str, out: str, precision: str, batch: str = "4") -> None:
    import datasets
    import peft
    import trl

    config = trl.SFTConfig(
        out,
        num_train_epochs=1,
        per_device_train_batch_size=int(batch),
        gradient_accumulation_steps=16 // int(batch),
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
    rows = datasets.Dataset.from_list([_as_trl_takes_it(row) for row in _json_lines(Path(data))])
    trainer = trl.SFTTrainer(model, config, train_dataset=rows, peft_config=lora)
    trainer.train()
    assert not trainer.model.is_gradient_checkpointing, "TRL recomputed, which is unfair to it"
    trainer.save_model(f"{out}/final")


def _prompt_and_response(tokenizer: Any, row: Row) -> tuple[list[int], list[int]]:
    prompt, response = _as_trl_takes_it(row).values()
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        response = response[0]["content"]
    return tokenizer.encode(prompt), [*tokenizer.encode(response, add_special_tokens=False), tokenizer.eos_token_id]


def _response_loss(base: str, adapter: Path, rows: list[Row]) -> float:
    import peft
    import torch
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model, nats, count = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().eval(), 0.0, 0
    for row in rows:
        prompt, response = _prompt_and_response(tokenizer, row)
        if len(prompt + response) <= LENGTH:
            with torch.no_grad():
                logits = model(torch.tensor([prompt + response[:-1]]), logits_to_keep=len(response)).logits[0]
            nats += torch.nn.functional.cross_entropy(logits, torch.tensor(response), reduction="sum").item()
            count += len(response)
    return nats / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="databricks-dolly-15k.jsonl, or BANKING77's train.csv")
    parser.add_argument("--job", choices=JOBS, default="dolly", help="banking77 has its labels in the system message")
    parser.add_argument("--model", help="by default SmolLM2-135M, and for banking77 its Instruct version")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="TRL takes bf16 as autocast")
    parser.add_argument("--int8", action="store_true", help="also time our run on an int8 base")
    parser.add_argument("--rows", type=int, default=256, help="to train on, from the first")
    parser.add_argument("--score-from", type=int, help="the first of the 100 rows that are scored")
    arguments = parser.parse_args()
    if not arguments.data.is_file():
        parser.error(f"{arguments.data} is no file")
    job = JOBS[arguments.job]
    rows = banking77.chats(arguments.data) if arguments.job == "banking77" else _json_lines(arguments.data)
    score_from = job.score_from if arguments.score_from is None else arguments.score_from
    scored = rows[score_from:][:100]
    if not scored:
        parser.error(f"{arguments.data} ends before --score-from {score_from}")
    model = arguments.model or job.model
    model = os.path.abspath(model) if os.path.exists(model) else model
    with tempfile.TemporaryDirectory() as scratch:
        data, precision = f"{scratch}/rows.jsonl", arguments.precision
        Path(data).write_text("\n".join(map(json.dumps, rows[: arguments.rows])))
        ours = [sys.executable, "-m", "nanotrain.finetune", "--model", model, "--data", data, *FLAGS.split()]
        ours += ["--precision", precision, "--template", job.template]
        bases = {"nanotrain": "float"} | ({"nanotrain-int8": "int8"} if arguments.int8 else {})
        commands = {
            name: [*ours, "--base-precision", base, "--out", f"{scratch}/{name}"] for name, base in bases.items()
        }
        theirs = "import sys; from bench.finetune_time import train_with_trl; train_with_trl(*sys.argv[1:])"
        commands["TRL"] = [sys.executable, "-c", theirs, model, data, f"{scratch}/TRL", precision, str(job.trl_batch)]
        turn = job.trl_turn * (2 if precision == "bf16" else 1)
        results = commands_by_turns(commands, dict.fromkeys(bases, 1) | {"TRL": turn})
        for name, result in results.items():
            result["loss"] = _response_loss(model, Path(scratch, name, "final"), scored)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
