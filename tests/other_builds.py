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
_QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
_ARM = BUILD["WHEELS"]["manylinux_2_28_aarch64"]
_BUILDS = {  # instruction set, target, further flags, what runs the program
    "sanitized": (None, BUILD["HERE"], _SANITIZERS, []),
    "races": (None, BUILD["HERE"], ["-O1", "-fsanitize=thread"], ["setarch", "-R"]),
    "pairs": ("portable", BUILD["HERE"], ["-DNT_EMULATE_PAIRS", "-O0", "-Wno-psabi"], []),
    "aarch64": ("portable", _ARM, [], [*_QEMU, "max"]),  # with i8mm
    "aarch64-dot": ("portable", _ARM, [], [*_QEMU, "neoverse-n1"]),
    "aarch64-plain": ("portable", _ARM, [], [*_QEMU, "cortex-a72"]),
}
# Every machine with a compiler checks the bf16 pair code, in hardware if it can.
_EMULATES_PAIRS = "avx512bf16" not in library.runnable() and BUILD["system_compiler"]()
WANTED = os.environ.get("NANOTRAIN_TEST_BUILDS", "pairs" if _EMULATES_PAIRS else "").split()


class RemoteLibrary:
    """Stands in for a Library: sends each call, with the memory of its tensors, to kernel_server.cpp."""

    own_matmul, has_matrix_unit, has_integer_products = True, False, True

    def __init__(self, wanted, folder):
        """`wanted` is a build's name, or NAME=FILE for a library that is built already, such as a wheel's."""
        self.name, _, given = wanted.partition("=")
        instruction_set, target, flags, runner = _BUILDS[self.name]
        build = self.name.partition("-")[0]
        source, program = Path(__file__).with_name("kernel_server.cpp"), folder / f"server-{build}"
        kernels = given or folder / f"kernels-{build}.so"
        with filelock.FileLock(f"{program}.lock"):
            if not os.path.exists(kernels):
                assert not BUILD["build"](instruction_set or library.runnable()[0], kernels, target, flags)
            if not program.exists():
                command = [*BUILD["compiler"](target), "-std=c++17", "-O1", *flags, source, "-pthread", "-ldl"]
                subprocess.run([*command, "-o", program], check=True)
        self.process = subprocess.Popen([*runner, program, kernels], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call_each(self, op, count, apart, *arguments):
        for index in range(count):
            self.call(op, *(a[index] if isinstance(a, list | torch.Tensor) else a for a in arguments))

    def call(self, op, *arguments):
        number, signature = library.load("portable").ops[op]
        integers, buffer_of, buffers = array("q", [number]), array("q", [-1]), {}
        for code, value in zip(signature, arguments, strict=True):
            if isinstance(value, torch.Tensor) and value.numel():
                start, size = value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
                buffers[start] = (ctypes.c_char * size).from_address(start)
                integers.append(value.data_ptr() - start)
                buffer_of.append(list(buffers).index(start))
            else:
                integers.append(0 if code == "p" else library.packed(code, value))
                buffer_of.append(-1)
        sizes = array("q", [torch.get_num_threads(), len(buffers)])
        for part in (sizes, integers, buffer_of, *buffers.values()):
            self.process.stdin.write(array("q", [len(part)]).tobytes() + bytes(part))
        self.process.stdin.flush()
        assert self.process.stdout.read(1) == b"\0", f"{op} failed in the {self.name} build"
        for buffer in buffers.values():
            assert self.process.stdout.readinto(buffer) == len(buffer)
