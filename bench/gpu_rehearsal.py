"""Runs whole commands on the stand-in for each kind of card, and compiles every kernel for it.

It fails on an error, a graph break, a second trace of anything, a kernel that gives way, or one that spills registers.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from bench import stand_in  # noqa: E402


def _commands(scratch: Path) -> None:
    import torch

    import nanotrain
    from bench import gpu_checks
    from nanotrain.train.graphs import Graphs

    def train(command: Any, name: str, data: list[dict[str, str]], **flags: Any) -> Any:
        with (
            gpu_checks.compiling("cuda"),
            mock.patch.object(Graphs, "release", autospec=True, side_effect=Graphs.release) as release,
        ):
            run = command(data, out=str(scratch / name), steps=20, seq_len=128, eval_every=10, device="cuda", **flags)
        assert release.called, "no CUDA graph was recorded"
        return run

    (shape := scratch / "shape.json").write_text(json.dumps(gpu_checks.LLAMA))
    rows = [
        {"prompt": f"Count on from {n}.", "response": " ".join(map(str, range(n, n + n % 9 + 1)))} for n in range(300)
    ]
    texts = [{"text": " ".join(row.values())} for row in rows]
    base = train(nanotrain.pretrain, "base", texts, model=shape)
    if torch.cuda.get_device_capability() >= (8, 9):
        train(nanotrain.pretrain, "fp8", texts, model=shape, precision="fp8", state_precision="bf16")
    flags = {"model": base.out, "lora": True, "lora_dropout": 0.1, "pass_tokens": 256}
    train(nanotrain.finetune, "packed", rows, share_starts=False, base_precision="int4", recompute=True, **flags)
    tuned = train(nanotrain.finetune, "shared", rows, **flags)
    answers = nanotrain.load(tuned, device="cuda").generate_all([row["prompt"] for row in rows[:5]], max_new_tokens=3)
    assert len(answers) == 5


def _check_for_spills() -> None:
    import triton

    dump = Path(triton.__file__).with_name("backends") / "nvidia/bin/cuobjdump"
    own = sorted(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/_*.cubin"))
    for cubin in own:
        usage = subprocess.run([dump, "-res-usage", cubin], capture_output=True, text=True, check=True).stdout
        assert re.search(r"STACK:0 .*LOCAL:0 ", usage), f"{cubin} spills: {usage}"
    assert own


def _rehearse() -> None:
    from bench import gpu_checks
    from bench.stand_in import counting
    from nanotrain.train.optimizer import GradScaler

    counting.switch_on()
    gpu_checks.kernels("cuda")
    # The stand-in's count of updates would be 0, which a run takes for divergence.
    counted = mock.patch.object(GradScaler, "store", lambda _, state: setattr(state, "updates", state.step))
    unchecked = mock.patch(
        "nanotrain.formats.hf.calibration.check_finite"
    )  # it computes nothing, so its sums are garbage
    with tempfile.TemporaryDirectory() as scratch, counted, unchecked:
        _commands(Path(scratch))
    _check_for_spills()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=stand_in.CARDS, default=["t4", "a100", "h100"])
    failed = False
    for card in parser.parse_args().cards:
        command = [sys.executable, "-c", "from bench import gpu_rehearsal; gpu_rehearsal._rehearse()"]
        environment = os.environ | stand_in.environment(card)
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = done.stdout.decode(errors="replace")
        if done.returncode or re.search("warning: (the kernel|the self-check|recording)", output):
            print(output, f"{card}: FAILED", sep="\n")
            failed = True
        else:
            print(f"{card}: passed")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
