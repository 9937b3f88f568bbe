"""Products with int8 and int4 weights, on every instruction set."""

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import assert_as_good, both_precisions, check

from nanotrain import ops
from nanotrain.ops import reference
from nanotrain.ops.arguments import Head, TrainedRows
from nanotrain.ops.cpu import products
from nanotrain.ops.quantized import Int4, Int8

both_directions = pytest.mark.parametrize("transposed", [True, False], ids=["forward", "backward"])
SIZES = [(1, 3, 1), (2, 64, 16), (3, 33, 64), (4, 200, 75), (11, 64, 70), (20, 131, 33), (49, 2300, 150)]


def guarded(guards, weight):
    for name, tensor in list(weight.named_buffers()):
        setattr(weight, name, guards.copy(tensor))
    return weight


def int8_for(guards, b, transposed):
    """A weight whose product in that direction has about this right operand, that operand, and its depth's scales."""
    weight = guarded(guards, Int8(b.T.contiguous() if transposed else b))
    expanded = weight.unpacked().double() * weight.column_scales * weight.row_scales[:, None]
    return (weight, expanded.T, weight.column_scales) if transposed else (weight, expanded, weight.row_scales)


def test_packing_loses_nothing():
    values = (
        torch.randint(-127, 128, (70, 133)).index_fill_(0, torch.tensor(0), 127).index_fill_(1, torch.tensor(0), 127)
    )
    assert torch.equal(Int8(values.float()).unpacked(), values.to(torch.int8))


@both_directions
@pytest.mark.parametrize("rows,depth,columns", SIZES)
def test_int8_sums_are_exact(guards, transposed, rows, depth, columns):
    """The values for each sum are whole numbers with one 127, by a power of two, and need no rounding."""
    b = torch.randint(-40, 41, (depth, columns)).float()
    b[torch.arange(max(depth, columns)) % depth, torch.arange(max(depth, columns)) % columns] = 127
    weight, exact_b, scales = int8_for(guards, b, transposed)
    a = torch.randint(-3, 4, (rows, depth + 32)).float()
    a[:, ::32], a[:, 1::32], a[:, 2::32], a[:, 3::32] = -127, 0, 127, 0
    a = (a * 2.0 ** torch.randint(-4, 4, (rows, depth // 64 + 2)).repeat_interleave(64, 1)[:, : depth + 32])[:, :depth]
    a, bias = guards.copy(a / scales), guards.copy(torch.randn(columns))
    found = products.int8_matmul(a, weight, transposed, guards.empty(rows, columns).fill_(1), bias, accumulate=True)
    exact = a.double() @ exact_b + bias + 1
    assert (found - exact).norm() < 1e-6 * exact.norm()


@both_precisions
@both_directions
@pytest.mark.parametrize("rows,depth,columns", SIZES[3:])
def test_rounding_the_left_operand_costs_at_most_a_percent(guards, dtype, transposed, rows, depth, columns):
    weight, b, scales = int8_for(guards, torch.randn(depth, columns), transposed)
    a = guards.copy((torch.randn(rows, depth) / scales * 10.0 ** torch.linspace(-25, 25, rows)[:, None]).to(dtype))
    found, exact = products.int8_matmul(a, weight, transposed, guards.empty(rows, columns)), a.double() @ b
    assert ((found - exact).norm(dim=1) / exact.norm(dim=1)).mean() < 0.0125
    for value in (torch.inf, torch.nan):
        a[-1, -1] = value
        found = products.int8_matmul(a, weight, transposed, guards.empty(rows, columns))
        assert not found[-1].isfinite().any() and found[:-1].isfinite().all()


@both_directions
def test_no_sum_overflows_where_all_products_are_large_and_agree(guards, transposed):
    signs = torch.cat([torch.ones(1, 96), -torch.ones(1, 96), torch.randint(2, (30, 96)) * 2 - 1.0])
    pairs = F.one_hot(torch.arange(96) // 2).T.float()[:32]  # which a first instruction adds
    for b in (signs, signs * pairs + 1e-3):
        weight, exact_b, scales = int8_for(guards, b.T.contiguous(), transposed)
        a = guards.copy(exact_b.T.float() / scales**2)
        found, exact = products.int8_matmul(a, weight, transposed, guards.empty(32, 32)), a.double() @ exact_b
        torch.testing.assert_close(found.diag().double(), exact.diag(), rtol=0.04, atol=0)  # values are about 14


@both_precisions
@both_directions
@pytest.mark.parametrize("rows,depth,columns", [(1, 3, 1), (40, 200, 75), (70, 1700, 33), (33, 64, 2300)])
def test_an_int8_weight_that_is_expanded_as_it_is_packed(guards, dtype, transposed, rows, depth, columns):
    weight, b, _ = int8_for(guards, torch.randn(depth, columns) * torch.rand(columns), transposed)
    a, bias = guards.copy(torch.randn(rows, depth).to(dtype)), guards.copy(torch.randn(columns))
    ours = products.int8_matmul(a, weight, transposed, guards.empty(rows, columns), bias, dtype)
    assert_as_good(ours, (a @ b.to(dtype)).float() + bias, a.double() @ b + bias, dtype)


@pytest.mark.parametrize("cap", [None, 3.0])
def test_an_int8_head_is_near_the_exact_one(guards, cap):
    """Its second tile of three has trained ones."""
    weight, bias = torch.randn(9400, 40) * 0.2, torch.randn(9400)
    ids, targets = torch.tensor([4700, 4800]), torch.cat([torch.tensor([4700, 9399]), torch.randint(9400, (12,))])
    int8 = guarded(guards, Int8(weight))
    hidden, values = torch.randn(14, 40), weight[ids] + 0.3 * torch.randn(2, 40)

    def results(module, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in (hidden, values)]
        head = Head(weight.to(dtype), bias.to(dtype), TrainedRows(ids, leaves[1]), cap, int8)
        found = module.head_log_probs(leaves[0], head, targets)
        return found, *torch.autograd.grad(found.sum(), leaves)

    for ours, exact in zip(results(ops, torch.float32), results(reference, torch.float64), strict=True):
        assert 0 < (ours - exact).norm() < 0.005 * exact.norm()


@both_precisions
@pytest.mark.parametrize("rows,inputs,outputs", [(1, 32, 5), (2, 700, 50), (7, 100, 53), (9, 100, 600), (9, 600, 70)])
def test_int4_linear(guards, monkeypatch, dtype, rows, inputs, outputs):
    monkeypatch.setattr(products, "_TILE", 1)
    weight, bias = guarded(guards, Int4(torch.randn(outputs, inputs))), torch.randn(outputs)

    def formula(x):
        return F.linear(x, weight.expanded().double(), bias.double())

    x = torch.randn(rows, inputs).to(dtype)
    check(guards, dtype, lambda m, x: m.linear(x, weight, bias, (), dtype), formula, x)
