"""Calculates what more cores could give a training step, on a machine that lacks them.

The kernels divide their work for that many threads, and one thread does it all. Each parallel region's time is then
divided by the threads that it had work for. That assumes even tasks, and memory that keeps up, so it is an upper bound.
"""

import argparse
import ctypes
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench import own_step, timing
from bench.shapes import LR, SHAPES
from nanotrain.config.settings import Finetune
from nanotrain.ops.cpu import library

BARRIER_SECONDS = 3e-6  # assumed


class _Rehearsal(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("threads", "regions")),
        *((name, ctypes.c_double) for name in ("seconds", "shared_seconds")),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-lora")
    parser.add_argument("--base-precision", choices=["float", "int8", "int4"], default="float")
    parser.add_argument("--tokens", type=int, default=128, help="in the step, which is one pass of rows of 128")
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    flags = parser.parse_args()
    shape = dataclasses.replace(SHAPES[flags.shape], windows=flags.tokens // 128, length=128)
    given = {"lora": bool(shape.lora_targets), "batch_size": shape.windows, "base_precision": flags.base_precision}
    settings = Finetune(**given, steps=10**6, lr=LR, warmup=0, threads=1, pass_tokens=flags.tokens)
    with tempfile.TemporaryDirectory() as folder:
        step, *_ = own_step.ours(shape, settings, None, Path(folder))
        step()
        alone = min(timing.seconds_of(step) for _ in range(2))
        address = ctypes.CDLL(str(library._folder() / library.file_name(library.selected().name))).nt_rehearsal
        address.restype = ctypes.POINTER(_Rehearsal)
        for threads in flags.threads:
            for _ in range(2):  # the first takes memory
                address()[0] = _Rehearsal(threads)
                seconds, found = timing.seconds_of(step), address()[0]
            serial = seconds - found.seconds
            speed_up = alone / (serial + found.shared_seconds + BARRIER_SECONDS * found.regions)
            shown = {"serial_share": serial / seconds, "barriers": found.regions, "speed_up": speed_up}
            print(json.dumps({"threads": threads} | shown))


if __name__ == "__main__":
    main()
