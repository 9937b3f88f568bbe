"""Held-out bits a byte against seconds of training: a plain transformers AdamW loop, and our tuned Muon.

Both take the same shape, tokenizer and windows, in the same order. Each run has a process of its own, and they take
turns step by step, so that a machine whose speed drifts treats them alike.
"""

import argparse
import json
import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import rc_context
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nanotrain import cli, recipes
from nanotrain.data.corpus import Corpus, tokenizer_of_token_files
from nanotrain.data.example import Example
from nanotrain.data.loader import Loader
from nanotrain.data.readers.row import Tally
from nanotrain.data.sources import find_sources
from nanotrain.data.windows import window_loader
from nanotrain.jobs.shape import recipe_shape
from nanotrain.model.decoder import Decoder
from nanotrain.model.spec import Spec
from nanotrain.ops.shapes import Extent
from nanotrain.settings import Prepare, Pretrain
from nanotrain.train import hardware, tuned
from nanotrain.train.loop import launched_steps
from nanotrain.train.machine import Machine
from nanotrain.train.plan import make_plan
from nanotrain.train.step import Trainer, summed_loss

Run = tuple[int, float | None]  # steps, and for transformers the learning rate
Contestant = tuple[Iterator[object], Callable[[list[Example]], float]]  # a step for each item; nats on some windows


def _ours(spec: Spec, loader: Loader, settings: Pretrain) -> Contestant:
    settings.optimizer, length = "muon", spec.max_length
    tuned.settle(settings, spec.config)
    machine, model = Machine(settings), Decoder(spec.config)
    model.initialize(settings.seed)
    tuned.rescale(model)
    footprint = machine.footprint(model, length, None)
    pass_tokens = machine.usual_pass(footprint, length, settings.batch_size, length, None)
    engine = machine.engine(model.to(machine.device), pass_tokens, Extent(length, True), settings.batch_size)
    trainer = Trainer(engine, settings)
    steps = (trainer.read() for _ in launched_steps(trainer, loader, make_plan(settings, loader)))
    return steps, lambda windows: summed_loss(engine, windows)[0]


def _transformers(spec: Spec, loader: Loader, settings: Pretrain) -> Contestant:
    import transformers

    assert settings.steps and settings.lr
    torch.manual_seed(settings.seed)
    device, steps, size = hardware.choose_device(settings), settings.steps, settings.batch_size
    config = transformers.AutoConfig.for_model(**spec.json | {"use_cache": False})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, settings.lr, betas=(0.9, 0.95), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, math.ceil(0.05 * steps), steps)
    in_bf16 = hardware.choose_precision(settings, device) == "bf16"

    def nats(windows: list[Example]) -> torch.Tensor:
        ids = torch.from_numpy(np.stack([window.tokens for window in windows]).astype(np.int64)).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
            logits = model(ids[:, :-1]).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="sum")

    def train() -> Iterator[float]:
        for step in range(steps):
            loss = nats([loader.at(step * size + index) for index in range(size)]) / (size * spec.max_length)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            yield loss.item()

    return train(), torch.no_grad()(lambda windows: sum(nats([window]).item() for window in windows))


def _measure(arguments: argparse.Namespace, steps: int, baseline_lr: float | None, turns: Connection) -> None:
    sources, spec = find_sources([str(arguments.out / "data")]), recipe_shape(arguments.shape)
    tokenizer, length = tokenizer_of_token_files(sources), spec.max_length
    assert tokenizer
    parts = [Corpus(arguments.out / "data", None, False).tokenized(s, tokenizer, None, Tally()) for s in sources]
    loader = window_loader(parts, [], length, tokenizer.size, eval_fraction=0, seed=0)
    text = arguments.held_out.read_text(encoding="utf-8")
    ids = np.array([tokenizer.end, *tokenizer.encode([text], [True])[0]])
    cuts = (ids[first : first + length + 1] for first in range(0, len(ids) - 1, length))
    windows = [Example(cut, np.ones(len(cut), bool)) for cut in cuts]

    settings = Pretrain(steps=steps, batch_size=arguments.batch_size, lr=baseline_lr)
    stepping, score = (_transformers if baseline_lr else _ours)(spec, loader, settings)
    seconds = 0.0
    turns.send(None)
    for step in range(1, steps + 1):
        turns.recv()
        started, point = time.perf_counter(), None
        next(stepping)
        seconds += time.perf_counter() - started
        if step in {math.ceil(steps * part / arguments.points) for part in range(1, arguments.points + 1)}:
            bits = score(windows) / math.log(2) / len(text.encode())
            point = {"tokens": step * settings.batch_size * length, "seconds": seconds, "bits_per_byte": bits}
        turns.send(point)


def _in_turns(arguments: argparse.Namespace, runs: dict[str, Run]) -> dict[str, list[dict[str, Any]]]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, run in runs.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=_measure, args=(arguments, *run, theirs), daemon=True).start()
        theirs.close()
        pipes[name].recv()
    curves: dict[str, list[dict[str, Any]]] = {name: [] for name in runs}
    for _, name in sorted(((step + 0.5) / steps, name) for name, (steps, _) in runs.items() for step in range(steps)):
        pipes[name].send(None)
        if point := pipes[name].recv():
            curves[name].append(point)
            print(f"{name}: {point['seconds']:.0f} s, {point['bits_per_byte']:.3f} bits a byte", file=sys.stderr)
    return curves


def _draw(curves: dict[str, list[dict[str, Any]]], goal: float, path: Path) -> None:
    axes = Figure(figsize=(7, 3.6), layout="constrained").add_subplot()
    for name, points in curves.items():
        color = "#1f6feb" if name.startswith("nanotrain") else "#9aa4af"
        axes.plot([p["seconds"] for p in points], [p["bits_per_byte"] for p in points], "o-", color=color, label=name)
    axes.axhline(goal, color="#9aa4af", linestyle=":")
    axes.set(xlabel="seconds of training", ylabel="held-out bits a byte", xlim=(0, None))
    with rc_context({"svg.fonttype": "none"}):
        axes.legend().figure.savefig(path, metadata={"Date": None})  # type: ignore[union-attr]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", nargs="+", required=True)
    add("--held-out", type=Path, required=True, help="a text file")
    add("--out", type=Path, default=Path("runs/time-to-loss"), help="a folder for this data and shape")
    add("--shape", default="qwen2-19m", help="a recipe, or a --size of pretrain")
    add("--batch-size", type=int, default=4)
    add("--steps", type=int, default=200, help="of the transformers loop")
    add("--lr", type=float, nargs="*", default=[6e-4, 1.5e-3, 3e-3], help="for it to try; the best counts")
    add("--our-steps", type=int, nargs="*", default=[60], help="each is a whole run, with its own schedule")
    add("--points", type=int, default=4, help="times that each run is scored")
    arguments = parser.parse_args()
    if Path(recipes.of_size(arguments.shape)).is_file():
        arguments.shape = recipes.of_size(arguments.shape)
    if status := cli.main(
        Prepare, ["--data", *arguments.data, "--model", arguments.shape, "--out", f"{arguments.out}/data"]
    ):
        sys.exit(status)

    runs: dict[str, Run] = {f"nanotrain, {steps} steps": (steps, None) for steps in arguments.our_steps}
    runs |= {f"transformers, {arguments.steps} steps at {lr:g}": (arguments.steps, lr) for lr in arguments.lr}
    curves = _in_turns(arguments, runs)
    (arguments.out / "time-to-loss.json").write_text(json.dumps(curves))
    ends = {name: points[-1] for name, points in curves.items()}
    goal = min([end for name, end in ends.items() if runs[name][1]] or ends.values(), key=lambda e: e["bits_per_byte"])
    print(f"{'':40}{'bits/byte':>10}{'tokens':>18}{'seconds':>15}")
    for name, end in ends.items():
        shares = (f"{end[key]:,.0f} ({end[key] / goal[key]:.0%})" for key in ("tokens", "seconds"))
        print("{:40}{:10.3f}{:>18}{:>15}".format(name, end["bits_per_byte"], *shares))
    _draw(curves, goal["bits_per_byte"], arguments.out / "time-to-loss.svg")


if __name__ == "__main__":
    main()
