"""Accuracy against the seconds of the whole process, on a CSV file of labels: ours beside what a user might pick.

Each contestant runs alone, on the whole machine. The test rows are scored once, after its clock has stopped.
"""

import argparse
import csv
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

Predict = Callable[[list[str]], Any]


def _rows(path: str) -> tuple[list[str], list[str]]:
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"].strip() for row in rows], [row["category"] for row in rows]


def tfidf(texts: list[str], labels: list[str], task: dict[str, Any]) -> Predict:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    regression = LogisticRegression(C=20, max_iter=200)
    return make_pipeline(make_union(words, characters), regression).fit(texts, labels).predict


def encoder(texts: list[str], labels: list[str], task: dict[str, Any]) -> Predict:
    import torch
    import transformers
    from sklearn.linear_model import LogisticRegression

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(task["encoder"])
    model = transformers.AutoModel.from_pretrained(task["encoder"]).eval()

    @torch.no_grad()
    def embedded(texts: list[str]) -> Any:
        found = torch.empty(len(texts), model.config.hidden_size)
        for part in torch.tensor(list(map(len, texts))).argsort().split(64):  # alike lengths spare padding
            inputs = tokenizer([texts[i] for i in part], padding=True, truncation=True, return_tensors="pt")
            found[part] = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(found).numpy()

    head = LogisticRegression(C=20, max_iter=200).fit(embedded(texts), labels)
    return lambda texts: head.predict(embedded(texts))


def trl(texts: list[str], labels: list[str], task: dict[str, Any]) -> None:
    """LoRA with our rank and rate. Its schedule follows the clock, as under our --minutes."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    def done() -> float:
        return min(1, (time.time() - began) / max(1, task["started"] + 60 * task["minutes"] - began))

    class Deadline(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            control.should_training_stop = done() == 1

    config = trl.SFTConfig(
        task["out"],
        max_steps=1 << 30,
        per_device_train_batch_size=8,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
    )
    rows = [
        {"prompt": [{"role": "user", "content": text}], "completion": [{"role": "assistant", "content": label}]}
        for text, label in zip(texts, labels, strict=True)
    ]
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    data = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(task["model"], config, train_dataset=data, peft_config=lora, callbacks=[Deadline()])
    began, trainer.optimizer = time.time(), torch.optim.AdamW(trainer.model.parameters(), 2e-3, weight_decay=0)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
        trainer.optimizer, lambda step: min(1, (step + 1) / 3) * (1 + math.cos(math.pi * done())) / 2
    )
    trainer.train()
    trainer.save_model(task["out"])


def _work(task: dict[str, Any]) -> None:
    """A peer's process. One that leaves no model to evaluate scores itself."""
    predict = globals()[task["peer"]](*_rows(task["train"]), task)
    found: dict[str, float] = {"seconds": time.time() - task["started"]}
    if predict:
        texts, labels = _rows(task["test"])
        found |= {"right_rows": int(sum(predict(texts) == labels)), "compared_rows": len(labels)}
    Path(task["out"], "found.json").write_text(json.dumps(found))


def _contestants(minutes: float) -> dict[str, str | list[str]]:
    """A peer's function, or our flags."""
    return {
        "TF-IDF": "tfidf",
        "MiniLM, linear head": "encoder",
        "--classify": ["--classify"],
        "--classify --minutes 1": ["--classify", "--minutes", "1"],
        "--classify --minutes 3": ["--classify", "--minutes", "3"],
        "--lora": ["--lora", "--minutes", str(minutes)],
        "TRL, LoRA": "trl",
    }


def _measure(contestant: str | list[str], task: dict[str, Any]) -> dict[str, Any]:
    columns, python = ["--prompt-column", "text", "--response-column", "category"], [sys.executable, "-m"]
    with tempfile.TemporaryDirectory() as out:
        started = time.time()
        if isinstance(contestant, str):
            own = json.dumps(task | {"peer": contestant, "out": out, "started": started})
            subprocess.run([sys.executable, __file__, "--work", own], check=True, stdout=sys.stderr)
            found = json.loads(Path(out, "found.json").read_text())
        else:
            flags = ["--model", task["model"], "--data", task["train"], *columns, "--out", out, *contestant]
            subprocess.run([*python, "nanotrain.finetune", *flags], check=True)
            found = {"seconds": time.time() - started}
        if "right_rows" not in found:
            flags = ["--model", out, "--data", task["test"], *columns, "--answers", "--max-new-tokens", "24", "--json"]
            found |= json.loads(subprocess.check_output([*python, "nanotrain.evaluate", *flags]))
    return {name: found[name] for name in ("seconds", "right_rows", "compared_rows")}


def draw(results: dict[str, dict[str, Any]], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    from nanotrain.common import statistics

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds of the whole process", ylabel="test accuracy in %, with its 95% interval")
    for (name, found), marker in zip(results.items(), "osD^vPX", strict=False):
        right, rows = found["right_rows"], found["compared_rows"]
        share, (low, high) = 100 * right / rows, statistics.interval(right, rows)
        name, color = (f"nanotrain {name}", "#1f6feb") if name.startswith("--") else (name, "#6e7781")
        errors = [[share - 100 * low], [100 * high - share]]
        label = f"{name}: {share:.1f}% in {found['seconds']:.0f} s"
        axes.errorbar(found["seconds"], share, errors, fmt=marker, color=color, label=label)
    axes.set(title=title, xlim=(0, None))
    axes.set_yscale(
        "function", functions=(lambda y: -((101 - y).clip(0) ** 0.5), lambda y: 101 - y**2)
    )  # spreads the top
    axes.set_yticks([0, 20, 40, 60, 70, 80, 90, 95])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a CSV file with the columns text and category")
    parser.add_argument("test", help="another")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--minutes", type=float, default=3, help="for LoRA on the whole model, ours and TRL's")
    parser.add_argument("--first", type=int, help="run only that many contestants; 3 leaves out those with a time")
    parser.add_argument("--chart", type=Path, help="an .svg or .png file")
    parser.add_argument("--title", default="")
    options = parser.parse_args()
    task, results = vars(options) | {"chart": None}, {}
    for name, contestant in list(_contestants(options.minutes).items())[: options.first]:
        results[name] = _measure(contestant, task)
        print(json.dumps({"name": name} | results[name]), flush=True)
    if options.chart:
        draw(results, options.title, options.chart)


if __name__ == "__main__":
    _work(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--work"] else main()
