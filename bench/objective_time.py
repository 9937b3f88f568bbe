"""A whole DPO or GRPO run with LoRA, from starting Python to the saved adapter: ours beside TRL's.

Both get the same rows in the same order. DPO reads pairs of a prompt and two texts; GRPO asks for sums.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from bench import reward_runs  # noqa: E402
from bench.timing import commands_by_turns  # noqa: E402

BATCH, GROUP = 8, 8
LR = {"dpo": 1e-4, "grpo": 5e-4}
FLAGS = f"--lora --epochs 1 --batch-size {BATCH} --lora-rank 16 --lora-alpha 32 --eval-fraction 0 --device cpu"
Row = dict[str, Any]


def _as_trl_takes_it(row: Row, is_chat: bool) -> Row:
    if not is_chat:
        texts = {name: row[name].strip() for name in row.keys() & {"chosen", "rejected"}}
        return row | texts | {"prompt": f"### Instruction:\n{row['prompt'].strip()}\n\n### Response:\n"}
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return row | {name: [{"role": roles[name], "content": row[name]}] for name in row.keys() & roles}


def train_with_trl(objective: str, model: str, data: str, out: str, precision: str, per_pass: str) -> None:
    import datasets
    import peft
    import transformers
    import trl

    from nanotrain.data.datasets.loader import shuffled
    from nanotrain.train.objectives.built_in_rewards import final_number

    def reward(completions: list[Any], answer: list[int], **others: Any) -> list[float | None]:
        texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
        return [final_number(text, str(wanted)) for text, wanted in zip(texts, answer, strict=True)]

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    rows = [json.loads(line) for line in Path(data).read_bytes().splitlines()]
    rows = [rows[shuffled(index, len(rows), "0/0/0")] for index in range(len(rows))]
    table = datasets.Dataset.from_list([_as_trl_takes_it(row, bool(tokenizer.chat_template)) for row in rows])
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    common = {"train_dataset": table, "processing_class": tokenizer, "peft_config": lora}
    settings = {
        "num_train_epochs": 1,
        "per_device_train_batch_size": int(per_pass),
        "gradient_accumulation_steps": BATCH * (GROUP if objective == "grpo" else 1) // int(per_pass),
        "learning_rate": LR[objective],
        "warmup_steps": math.ceil(0.05 * math.ceil(len(rows) / BATCH)),
        "lr_scheduler_type": "cosine",
        "gradient_checkpointing": False,
        "bf16": precision == "bf16",
        "use_cpu": True,
        "model_init_kwargs": {"dtype": "float32"},
        "save_strategy": "no",
        "report_to": "none",
    }
    if objective == "dpo":
        config = trl.DPOConfig(out, train_sampling_strategy="sequential", **settings)
        trainer = trl.DPOTrainer(model, args=config, **common)
    else:
        sampling = {"num_generations": GROUP, "max_completion_length": reward_runs.MAX_NEW_TOKENS}
        config = trl.GRPOConfig(out, shuffle_dataset=False, **sampling, **settings)
        trainer = trl.GRPOTrainer(model, reward, config, **common)
    trainer.train()
    assert not trainer.model.is_gradient_checkpointing, "TRL recomputed, which is unfair to it"
    trainer.save_model(f"{out}/final")


def _commands(arguments: argparse.Namespace, data: str, folder: str) -> dict[str, list[str]]:
    objective, precision = arguments.objective, arguments.precision
    model = os.path.abspath(arguments.model) if os.path.exists(arguments.model) else arguments.model
    ours = [sys.executable, "-m", "nanotrain.finetune", "--model", model, "--data", data, *FLAGS.split()]
    ours += ["--precision", precision, "--lr", str(LR[objective])]
    if objective == "grpo":
        ours += ["--reward", "final_number", "--max-new-tokens", str(reward_runs.MAX_NEW_TOKENS)]
    theirs = "import sys; from bench.objective_time import train_with_trl; train_with_trl(*sys.argv[1:])"
    per_pass = str(arguments.trl_pass or (1 if objective == "dpo" else GROUP))
    commands = {
        "nanotrain": [*ours, "--out", f"{folder}/nanotrain"],
        "nanotrain-int8": [*ours, "--base-precision", "int8", "--out", f"{folder}/nanotrain-int8"],
        "TRL": [sys.executable, "-c", theirs, objective, model, data, f"{folder}/TRL", precision, per_pass],
    }
    return {name: commands[name] for name in arguments.only}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", choices=LR)
    parser.add_argument("pairs", type=Path, nargs="?", help="for DPO: JSON lines of prompt, chosen and rejected")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="TRL takes bf16 as autocast")
    parser.add_argument("--rows", type=int, default=64, help="pairs or prompts to train on, from the first")
    parser.add_argument("--trl-pass", type=int, help="pairs or completions in one of TRL's passes; by default 1 or 8")
    names = ["nanotrain", "TRL", "nanotrain-int8"]
    parser.add_argument("--only", nargs="+", choices=names, default=names[:2], help="the runs to make")
    parser.add_argument("--test", type=Path, help="pairs on which each adapter's accuracy is measured")
    parser.add_argument("--out", type=Path, help="a folder that keeps the runs")
    arguments = parser.parse_args()
    if arguments.objective == "dpo" and not (arguments.pairs and arguments.pairs.is_file()):
        parser.error("DPO needs a file of pairs")
    rows = reward_runs.sums()
    if arguments.objective == "dpo":
        rows = list(map(json.loads, arguments.pairs.read_bytes().splitlines()))
        rows = [row for row in rows if row["chosen"].strip() != row["rejected"].strip()]  # which TRL would keep
    with tempfile.TemporaryDirectory() as scratch:
        data, folder = f"{scratch}/rows.jsonl", os.path.abspath(arguments.out or scratch)
        Path(data).write_text("\n".join(map(json.dumps, rows[: arguments.rows])))
        commands = _commands(arguments, data, folder)
        results = commands_by_turns(commands, {name: 4 if name == "TRL" else 1 for name in commands})
        for name in results if arguments.test else ():
            import nanotrain

            found = nanotrain.evaluate(Path(folder, name, "final"), arguments.test, precision="fp32")
            results[name] |= {key: found[key] for key in ("loss", "pair_accuracy", "chosen_is_longer")}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
