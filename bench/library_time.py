"""The training step on several builds of a kernel library, such as two compilers', by turns in one process."""

import argparse
import ctypes
import functools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench import own_step, timing
from bench.shapes import LR, SHAPES
from nanotrain.config.settings import Finetune
from nanotrain.ops.cpu import library


def _on_build(build: library.Library, step: own_step.Step) -> None:
    with mock.patch.object(library, "selected", lambda: build):
        step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", type=Path, nargs="+", help="files for this processor's best instruction set")
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-lora")
    parser.add_argument("--int8", action="store_true", help="for the base of a LoRA shape")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    shape, name = SHAPES[arguments.shape], library.runnable()[0]
    builds = {str(path): library.on_torch_threads(name, ctypes.CDLL(path.resolve())) for path in arguments.libraries}
    settings = Finetune(
        device="cpu",
        lora=bool(shape.lora_targets),
        base_precision="int8" if arguments.int8 else "auto",
        batch_size=shape.windows,
        steps=10**6,
        lr=LR,
    )
    with tempfile.TemporaryDirectory() as scratch:
        step, *_ = own_step.ours(shape, settings, None, Path(scratch))
        steps = {path: functools.partial(_on_build, build, step) for path, build in builds.items()}
        seconds = timing.functions_by_turns(steps, 1 + arguments.rounds)  # the first warms up
    print(json.dumps({path: round(shape.tokens / statistics.median(own[1:])) for path, own in seconds.items()}))


if __name__ == "__main__":
    main()
