"""Builds of the kernels that run in another process. NANOTRAIN_TEST_BUILDS names those that the tests should use."""

import ctypes
import os
import runpy
import subprocess
from array import array
from pathlib import Path

import filelock
import torch

from nanotrain.ops.cpu import library

BUILD = runpy.run_path(str(Path(__file__).resolve().parents[1] / "kernels" / "build.py"))
_SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
_BUILDS = {  # instruction set, target, further flags, what runs the program
    "sanitized": (None, BUILD["HERE"], _SANITIZERS, []),
    "pairs": ("portable", BUILD["HERE"], ["-DNT_EMULATE_PAIRS", "-O0", "-Wno-psabi"], []),
    "aarch64": ("portable", BUILD["WHEELS"]["manylinux_2_28_aarch64"], [], _QEMU),
}
# Every machine with a compiler checks the bf16 pair code, in hardware if it can.
_EMULATES_PAIRS = "avx512bf16" not in library.runnable() and BUILD["system_compiler"]()
WANTED = os.environ.get("NANOTRAIN_TEST_BUILDS", "pairs" if _EMULATES_PAIRS else "").split()


class RemoteLibrary:
    """Stands in for a Library: sends each call, with the memory of its tensors, to kernel_server.cpp."""

    own_matmul, has_matrix_unit = True, False

    def __init__(self, wanted, folder):
        """`wanted` is a build's name, or NAME=FILE for a library that is built already, such as a wheel's."""
        self.name, _, given = wanted.partition("=")
        instruction_set, target, flags, runner = _BUILDS[self.name]
        source, program = Path(__file__).with_name("kernel_server.cpp"), folder / f"server-{self.name}"
        kernels = given or folder / f"kernels-{self.name}.so"
        with filelock.FileLock(f"{program}.lock"):
            if not os.path.exists(kernels):
                assert not BUILD["build"](instruction_set or library.runnable()[0], kernels, target, flags)
            if not program.exists():
                command = [*BUILD["compiler"](target), "-std=c++17", "-O1", *flags, source, "-pthread", "-ldl"]
                subprocess.run([*command, "-o", program], check=True)
        self.process = subprocess.Popen([*runner, program, kernels], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, op, *arguments):
        integers, buffer_of, doubles, buffers = array("q"), array("q"), array("d"), {}
        for code, value in zip(library._SIGNATURES[op].replace(" ", ""), arguments, strict=True):
            if code == "d":
                doubles.append(value)
            elif isinstance(value, torch.Tensor) and value.numel():
                start, size = value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
                buffers[start] = (ctypes.c_char * size).from_address(start)
                integers.append(value.data_ptr() - start)
                buffer_of.append(list(buffers).index(start))
            else:
                integers.append(value if code == "i" else 0)
                buffer_of.append(-1)
        sizes = array("q", [torch.get_num_threads(), len(buffers)])
        for part in (f"nt_{op}\0".encode(), sizes, integers, buffer_of, doubles, *buffers.values()):
            self.process.stdin.write(array("q", [len(part)]).tobytes() + bytes(part))
        self.process.stdin.flush()
        assert self.process.stdout.read(1) == b"\0", f"{op} failed in the {self.name} build"
        for buffer in buffers.values():
            assert self.process.stdout.readinto(buffer) == len(buffer)
