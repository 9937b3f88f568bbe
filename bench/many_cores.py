"""Calculates what more cores could give a training step, on a machine that lacks them.

The kernels divide their work for that many threads, and one thread does it all. Each parallel region's time is then
divided by the threads that it had work for. That assumes even tasks, and memory that keeps up, so it is an upper bound.
"""

import argparse
import ctypes
import dataclasses
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench import op_profile, own_step
from bench.shapes import LR, SHAPES
from nanotrain.config.settings import Finetune
from nanotrain.ops.cpu import library

BARRIER_SECONDS = 3e-6  # assumed
_Body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class Counting(library.Library):
    """A private copy of the best library, on a pool that notes each region's threads and seconds."""

    def __init__(self, folder: Path, threads: int) -> None:
        name = library.runnable()[0]
        handle = ctypes.CDLL(str(shutil.copy(library._folder() / library.file_name(name), folder)))
        super().__init__(name, handle)
        self.threads, self.asked, self.seconds = threads, list[int](), list[float]()

        @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Body, ctypes.c_void_p)
        def parallel_for(first: int, end: int, grain: int, body: Any, context: int) -> int:
            started = time.perf_counter()
            body(first, end, context)
            self.asked.append(end - first)
            self.seconds.append(time.perf_counter() - started)
            return 0

        @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_uint32))
        def count_threads(count: Any) -> int:
            count[0] = self.threads
            return 0

        self.pool = parallel_for, count_threads
        handle.nt_init(*self.pool)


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
        outside, alone = min((op_profile.outside_kernels(step) for _ in range(3)), key=lambda found: found[1])
        counting = Counting(Path(folder), 1)
        for counting.threads in flags.threads:
            # A replay would hide its regions in one.
            with mock.patch.object(library, "selected", lambda: counting), op_profile.without_replay():
                step()
                counting.asked, counting.seconds = [], []
                unreplayed, seconds = op_profile.outside_kernels(step)
            serial = outside + seconds - unreplayed - sum(counting.seconds)
            shared = sum(each / threads for each, threads in zip(counting.seconds, counting.asked, strict=True))
            speed_up = alone / (serial + shared + BARRIER_SECONDS * len(counting.asked))
            found = {"serial_share": serial / alone, "barriers": len(counting.asked), "speed_up": speed_up}
            print(json.dumps({"threads": counting.threads} | found))


if __name__ == "__main__":
    main()
