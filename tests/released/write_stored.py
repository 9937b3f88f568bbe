"""Has a release write its samples into tests/stored/.

    python tests/released/write_stored.py CHECKOUT            writes tests/stored/MAJOR.MINOR/
    python tests/released/write_stored.py CHECKOUT --curves   writes tests/stored/curves/

CHECKOUT is the release's source tree, with its kernels built. A folder that exists is never written again.
"""

import argparse
import contextlib
import hashlib
import importlib
import io
import json
import os
import random
import runpy
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

STORED = Path(__file__).resolve().parents[1] / "stored"
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "hill", "quickly", "red", "old", "and", "saw"]
OTHER_WORDS = ["one", "two", "three", "plus", "minus", "times", "is", "not", "7", "42", "then", "the"]

# Large initial weights make the loss depend on every part of the model.
SHAPE = {
    "model_type": "llama",
    "vocab_size": 270,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
    "initializer_range": 0.3,
}
SMALL = "--device cpu --precision fp32 --batch-size 2 --keep 1"
TEXT = f"--data text.txt --model shape.json --seq-len 16 --eval-fraction 0.1 {SMALL}"
EXAMPLES = "--model finished/pretrain/final --data examples.jsonl"
TUNING = f"{EXAMPLES} --eval-fraction 0.25 {SMALL} --steps 4"

# Each of these is stored twice: finished, and stopped.
JOBS = {
    "pretrain": f"pretrain {TEXT} --steps 4 --lr 1e-2",
    "lora": f"finetune {TUNING} --lora --lora-rank 2 --lora-dropout 0.3 --lr 5e-2",
    "all-weights": f"finetune {TUNING} --lr 1e-2",
}
# These are stored stopped. They lean on defaults, which may differ between releases.
RECIPES = {
    "python-stdlib": f"pretrain --recipe python-stdlib {TEXT} --steps 4",
    "llama-guanaco": f"finetune --recipe llama-guanaco {EXAMPLES} --seq-len 128 {SMALL}",
}
SINCE_0_2 = {
    "muon": f"pretrain {TEXT} --steps 4 --optimizer muon",
    "bf16-state": f"pretrain {TEXT} --steps 4 --lr 1e-2 --state-precision bf16",
    "minutes": f"pretrain {TEXT} --minutes 0.0007 --eval-every 1000",
    "default-lora": f"finetune {EXAMPLES} --device cpu --lora --steps 4",
    "int8-base": f"finetune {TUNING} --lora --lora-rank 2 --lr 5e-2 --base-precision int8",
}
SINCE_0_8 = {
    "int4-base": f"finetune {TUNING} --lora --lora-rank 2 --lr 5e-2 --base-precision int4",
    "dpo": f"finetune {TUNING.replace('examples.jsonl', 'pairs.jsonl')} --lora --lora-rank 2 --lr 5e-2",
    "grpo": f"finetune {TUNING} --lr 1e-2 --reward rewards.py:length --group-size 3 --max-new-tokens 4 --kl-weight 0.1",
}
PROMPTED = {  # from 0.8 on; stored twice, as JOBS are
    "prompted": f"finetune {TUNING} --lora --template chatml --system Brief --prompt-format 'Q: {{instruction}}'",
}
DECISIVE_SETTINGS = ("optimizer", "lr", "betas", "schedule", "weight_decay", "state_precision", "base_precision")
DECISIVE_SETTINGS += ("objective", "dpo_beta", "group_size", "temperature")

CURVE_SHAPE = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}
CURVE_MODELS = {
    "llama": {"model_type": "llama", "num_key_value_heads": 2, "tie_word_embeddings": True},
    "gpt_neox": {"model_type": "gpt_neox", "hidden_dropout": 0.1, "rotary_pct": 0.5},
    "sequential": {"model_type": "gpt_neox", "hidden_dropout": 0.1, "use_parallel_residual": False},
    "phi": {"model_type": "phi"},
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEN_STEPS = "--device cpu --precision fp32 --steps 10 --batch-size 4 --eval-fraction 0.1 --eval-every 5"
WINDOWS = f"--seq-len 32 {TEN_STEPS}"
ROWS = f"--model base --data examples.jsonl {TEN_STEPS}"
CURVES = {
    "adamw-on-a-mix": f"pretrain --data text.txt@3 other.txt@1 --model llama.json {WINDOWS} --grad-accum 2 --seed 1",
    "muon": f"pretrain --data text.txt --model llama.json {WINDOWS} --optimizer muon",
    "gpt-neox-with-dropout": f"pretrain --data text.txt --model gpt_neox.json {WINDOWS} --schedule linear --warmup 3",
    "gpt-neox-sequential": f"pretrain --data text.txt --model sequential.json {WINDOWS} --schedule constant",
    "phi": f"pretrain --data text.txt --model phi.json {WINDOWS} --schedule wsd --embedding-lr 1e-2 --clip 0",
    "continued": f"pretrain --data other.txt --model base {WINDOWS} --lr 2e-3",
    "all-weights": f"finetune {ROWS} --lr 2e-3 --weight-decay 0.1",
    "lora-with-dropout": f"finetune {ROWS} --lora --lora-rank 4 --lora-dropout 0.3 --lr 5e-3",
    "lora-recomputed": f"finetune {ROWS} --lora --rslora --lr 2e-3 --seq-len 96 --recompute --pass-tokens 96",
    "lora-with-unseen-tokens": f"finetune {ROWS} --lora --template chat.jinja --lr 5e-3",
}


def run(line):
    """Returns what the command printed. Of the ways to start one, `python -m` is the one that every release has."""
    print(line, file=sys.stderr)
    command, *arguments = shlex.split(line)
    sys.argv = [command, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_module(f"nanotrain.{command}", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise
    return printed.getvalue()


def read_json(path):
    return json.loads(Path(path).read_text())


def write_json(path, value):
    Path(path).write_text(json.dumps(value, indent=2) + "\n")


def sentences(count, seed, words=WORDS):
    draw = random.Random(seed)
    return [" ".join(draw.choices(words, k=draw.randint(3, 10))).capitalize() + "." for _ in range(count)]


def write_data(lines, rows):
    Path("text.txt").write_text("\n".join(sentences(lines, 0)))
    with open("examples.jsonl", "w") as file:
        for prompt, response in zip(sentences(rows, 1), sentences(rows, 2), strict=True):
            print(json.dumps({"instruction": prompt, "response": response}), file=file)


def write_pairs_and_reward(rows):
    with open("pairs.jsonl", "w") as file:
        for texts in zip(*(sentences(rows, seed) for seed in (1, 2, 3)), strict=True):
            print(json.dumps(dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))), file=file)
    Path("rewards.py").write_text("def length(completions):\n    return [len(text) for text in completions]\n")


def left_alone(line, start=None):
    """The metrics and the settings of a run that nothing stops. It goes on from a copy of the run in `start`."""
    with tempfile.TemporaryDirectory() as out:
        if start:
            shutil.copytree(start, out, dirs_exist_ok=True)
        run(f"{line} --out {shlex.quote(out)}")
        metrics = [json.loads(row) for row in Path(out, "metrics.jsonl").read_text().splitlines()]
        settings = read_json(Path(out, "summary.json"))["settings"]
    for row in metrics:
        del row["tokens_per_s"]
    return metrics, settings


def write_finished(name, line):
    out = f"finished/{name}"
    command = f"{line} --out {out}"
    run(command)
    extend = "--steps 6 --extend"
    data = "text.txt" if name == "pretrain" else "examples.jsonl"
    evaluate = f"--data {data} --device cpu --precision fp32 --json"
    generate = "--prompt 'The cat' --max-new-tokens 6 --device cpu --precision fp32"
    return {
        "command": command,
        "out": out,
        "extend": {"flags": extend, "result": left_alone(f"{line} {extend}", start=out)[0]},
        "evaluate": {"flags": evaluate, "result": json.loads(run(f"evaluate --model {out} {evaluate}"))},
        "generate": {"flags": generate, "result": run(f"generate --model {out} {generate}")},
    }


def write_stopped(name, line):
    if name in RECIPES:  # these go where a recipe's run goes by default
        out, command = f"runs/{name}", line
    else:
        out, command = f"stopped/{name}", f"{line} --out stopped/{name}"
    run(f"{command} --stop-after-minutes 1e-9")
    steps = read_json(f"{out}/run.json")["steps"]
    if steps < 3:
        raise SystemExit(f"{name} has only {steps} step(s). Try again when the machine is idle.")
    if name == "minutes":  # a second timing would give another length
        line += f" --minutes None --steps {steps}"
    metrics, settings = left_alone(line)
    metrics[0].pop("pair_accuracy", None)  # all margins are 0 but for rounding
    decisive = {key: settings[key] for key in DECISIVE_SETTINGS if key in settings}
    return {"command": command, "out": out, "settings": decisive, "metrics": metrics}


def write_release(release):
    write_data(lines=30, rows=8)
    write_json("shape.json", SHAPE)
    prepare = "prepare --data text.txt --model shape.json --out prepared"
    run(prepare)
    jobs = JOBS | (PROMPTED if tuple(map(int, release.split("."))) >= (0, 8) else {})
    finished = {name: write_finished(name, line) for name, line in jobs.items()}
    lines = jobs | RECIPES | ({} if release == "0.1" else SINCE_0_2)
    if tuple(map(int, release.split("."))) >= (0, 8):
        write_pairs_and_reward(rows=8)
        lines |= SINCE_0_8
    stopped = {name: write_stopped(name, line) for name, line in lines.items()}
    write_json("commands.json", {"prepared": prepare, "finished": finished, "stopped": stopped})


def write_curves():
    write_data(lines=200, rows=40)
    Path("other.txt").write_text("\n".join(sentences(120, 3, OTHER_WORDS)))
    Path("chat.jinja").write_text(CHAT_TEMPLATE)
    for name, keys in CURVE_MODELS.items():
        write_json(f"{name}.json", keys | CURVE_SHAPE)
    run("pretrain --data text.txt --model llama.json --device cpu --precision fp32 --seq-len 64 --steps 100 --out run")
    Path("run/final").rename("base")
    Path("base/README.md").unlink()
    shutil.rmtree("run")
    curves = {name: {"command": line, "metrics": left_alone(line)[0]} for name, line in CURVES.items()}
    write_json("curves.json", curves)


def with_checksum(record):
    record = {key: value for key, value in record.items() if key != "checksum"}
    return record | {"checksum": hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()}


def renew_checksums(path):
    state = read_json(path)
    for name in state["files"]:
        state["files"][name] = hashlib.sha256((path.parent / name).read_bytes()).hexdigest()
    write_json(path, with_checksum(state | {"run": with_checksum(state["run"])}))


def make_portable(folder):
    """Takes out the plots, the processor's name, and the absolute paths of bases and references."""
    for path in list(folder.rglob("loss.png")):
        path.unlink()
    replacements = {f"{folder}/": ""}
    for path in folder.rglob("summary.json"):
        replacements[read_json(path)["hardware"]["name"]] = "CPU"
    for name in ("adapter_config.json", "summary.json", "README.md", "run.json", "state.json"):
        for path in folder.rglob(name):
            text = path.read_text()
            for old, new in replacements.items():
                text = text.replace(old, new)
            path.write_text(text)
    for path in folder.rglob("run.json"):
        write_json(path, with_checksum(read_json(path)))
    for path in folder.glob("**/checkpoints/*/adapter_config.json"):
        renew_checksums(path.with_name("state.json"))
    for path in folder.rglob("*"):
        if path.is_file() and str(folder).encode() in path.read_bytes():
            raise SystemExit(f"{path} still holds an absolute path.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--curves", action="store_true")
    arguments = parser.parse_args()
    checkout = arguments.checkout.resolve()

    os.environ["NANOTRAIN_KERNELS"] = "portable"  # so that --precision auto is fp32, which every processor has
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(checkout))
    package = importlib.import_module("nanotrain")
    if Path(package.__file__).parents[1] != checkout:
        parser.error(f"{checkout} holds no nanotrain")
    release = ".".join(package.__version__.split(".")[:2])
    target = STORED / ("curves" if arguments.curves else release)
    if target.exists():
        parser.error(f"{target} exists, and what a release wrote never changes")

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if arguments.curves:
            write_curves()
        else:
            write_release(release)
        make_portable(Path.cwd())
        shutil.copytree(Path.cwd(), target)


if __name__ == "__main__":
    main()
