"""With many threads, the kernels have work for each and passes grow. test_kernels.py checks the results."""

import ctypes
import shutil

import pytest
import torch

from bench.shapes import SHAPES
from nanotrain import ops
from nanotrain.config.settings import Finetune
from nanotrain.ops.arguments import Heads, LoraFactors
from nanotrain.ops.batch import Segments
from nanotrain.ops.cpu import library, products
from nanotrain.run import setup
from nanotrain.train.machine import Machine, StepShape

THREADS = 64
_Body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class Counting(library.Library):
    """A private copy of the best library, on a pool that notes how many threads each loop has work for."""

    def __init__(self, folder):
        name = library.runnable()[0]
        handle = ctypes.CDLL(shutil.copy(library._folder() / library.file_name(name), folder))
        super().__init__(name, handle)
        self.own_matmul, self.has_matrix_unit, self.asked = True, False, []

        @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Body, ctypes.c_void_p)
        def parallel_for(first, end, grain, body, context):
            self.asked.append(end - first)
            body(first, end, context)
            return 0

        @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_uint32))
        def count_threads(count):
            count[0] = THREADS
            return 0

        self.pool = parallel_for, count_threads
        handle.nt_init(*self.pool)


@pytest.fixture
def counting(tmp_path, monkeypatch):
    copy = Counting(tmp_path)
    monkeypatch.setattr(library, "selected", lambda: copy)
    return copy


@pytest.mark.parametrize(
    "lengths,parents",
    [([4096], []), ([3600, *[31] * 16], [-1, *[0] * 16]), ([96, *[40] * 100], [-1, *[0] * 100])],
    ids=["one document", "a long root", "a short root"],
)
def test_attention_on_one_tree_with_two_heads(counting, lengths, parents):
    heads = Heads(2, 1, 64)
    qkv = torch.randn(4096, sum(heads.widths), requires_grad=True)
    ops.attention(qkv, Segments.of_lengths(lengths, parents), heads).sum().backward()
    assert len(counting.asked) >= 4 and set(counting.asked) == {THREADS}


@pytest.mark.parametrize("rows,depth,columns", [(8192, 96, 96), (96, 8192, 96), (256, 96, 8192)])
def test_matmul_with_any_one_long_side(counting, rows, depth, columns):
    a, b = torch.randn(rows, depth), torch.randn(depth, columns)
    products.matmul(torch.float32, a, b, torch.empty(rows, columns))
    assert counting.asked[0] == THREADS


def test_lora(counting):
    a, b = torch.randn(16, 96, requires_grad=True), torch.randn(96, 16, requires_grad=True)
    counting.own_matmul = False  # so that only the adapter asks
    y = ops.linear(torch.randn(1536, 96), torch.randn(96, 96), None, [LoraFactors(a, b, 0, 1.0, 0.0, None)], a.dtype)
    y.sum().backward()
    assert counting.asked.count(THREADS) >= 2


def test_passes_grow_with_the_threads_where_memory_is_plentiful(monkeypatch):
    machine = Machine(device=torch.device("cpu"), precision="bf16")
    estimate = setup.estimate_for(Finetune(lora=True), machine, SHAPES["smollm2-lora"].on_meta(), 512, None)

    def usual(threads, free, step_tokens=1 << 16):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return estimate.pass_tokens(StepShape(examples=step_tokens // 512, max_length=512, uniform=True), 512, free)

    assert usual(2, 64e9) == 1024 and usual(THREADS, 64e9) == 8192  # the estimates below are for as many threads
    assert usual(THREADS, estimate.peak(1024)) == 1024
    assert usual(THREADS, 64e9, 2048) == 2048
    assert usual(THREADS, 2 * estimate.peak(4096)) == 4096
    assert usual(THREADS, estimate.peak(1000)) == 512
