"""With many threads, the kernels have work for each and passes grow. test_kernels.py checks the results."""

import ctypes
import shutil

import pytest
import torch

from bench.shapes import SHAPES
from nanotrain.ops.native import build, kernels, library
from nanotrain.ops.shapes import Heads, LowRank
from nanotrain.train import memory

THREADS = 64
_Body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class Counting(library.Library):
    """A private copy of the best library, on a pool that notes how many threads each loop has work for."""

    def __init__(self, folder):
        name = library.runnable()[0]
        handle = ctypes.CDLL(shutil.copy(library._folder() / build.library_name(name), folder))
        super().__init__(name, handle)
        self.own_matmul, self.asked = True, []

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
def counting(tmp_path):
    return Counting(tmp_path)


def test_attention_on_one_document_with_two_heads(counting):
    heads, boundaries = Heads(2, 1, 64), torch.tensor([0, 4096], dtype=torch.int32)
    qkv = torch.randn(4096, sum(heads.widths))
    out, log_sums = kernels.attention_forward(counting, qkv, boundaries, heads)
    kernels.attention_backward(counting, qkv, out, log_sums, out, boundaries, heads)
    assert counting.asked == [THREADS] * 4


@pytest.mark.parametrize("rows,depth,columns", [(8192, 96, 96), (96, 8192, 96), (256, 96, 8192)])
def test_matmul_with_any_one_long_side(counting, rows, depth, columns):
    a, b = torch.randn(rows, depth), torch.randn(depth, columns)
    kernels.matmul(counting, torch.float32, a, b, torch.empty(rows, columns))
    assert counting.asked[0] == THREADS


def test_lora(counting):
    adapter, x = LowRank(torch.randn(16, 96), torch.randn(96, 16), 0, 1.0, 0.0, None), torch.randn(1536, 96)
    low = kernels.lora_forward(counting, adapter, x, x.clone())
    kernels.lora_backward(counting, adapter, x, low, x, None)
    assert counting.asked[:2] == [THREADS] * 2


def test_passes_grow_with_the_threads_where_memory_is_plentiful():
    footprint = memory.footprint_of(SHAPES["smollm2-lora"].on_meta(), torch.bfloat16, False)

    def usual(threads, room, step_tokens=1 << 16):
        return footprint.usual_pass(512, step_tokens, threads, room)

    assert usual(2, 64e9) == usual(THREADS, footprint.peak(1024)) == 1024
    assert usual(THREADS, 64e9) == 8192 and usual(THREADS, 64e9, 2048) == 2048
    assert usual(THREADS, 2 * footprint.peak(4096)) == 4096
    assert usual(THREADS, footprint.peak(1000)) == 512
