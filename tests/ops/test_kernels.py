"""The kernels, but those of attention and the recurrent layers."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import BF16, FP32, FP64, assert_as_good, both_precisions, check, check_attention

from nanotrain import ops
from nanotrain.ops import orthogonal, reference
from nanotrain.ops.arguments import (
    AdamWState,
    AdamWStep,
    DropoutSeed,
    Heads,
    LoraFactors,
    MuonStep,
    TrainedRows,
)
from nanotrain.ops.batch import Segments
from nanotrain.ops.cpu import products


@both_precisions
@pytest.mark.parametrize("own_matmul", [True, False], ids=["own", "torch"])
@pytest.mark.parametrize(
    "rows,inputs,outputs",
    [(1, 1, 1), (1, 64, 130), (7, 33, 5), (50, 1, 17), (131, 96, 200), (1100, 37, 70), (9, 2300, 67), (65, 601, 101)],
)
@pytest.mark.one_in(3)
def test_linear(guards, instruction_set, monkeypatch, dtype, own_matmul, rows, inputs, outputs):
    monkeypatch.setattr(instruction_set, "own_matmul", own_matmul)
    x, weight, bias = torch.randn(rows, inputs).to(dtype), torch.randn(outputs, inputs), torch.randn(outputs)
    for out in {dtype, FP32}:
        check(guards, dtype, lambda m, x, w, b, out=out: m.linear(x, w, b, (), out), F.linear, x, weight, bias)


@both_precisions
@pytest.mark.parametrize("own_matmul", [True, False], ids=["own", "torch"])
@pytest.mark.parametrize("rows,depth,columns", [(70, 50, 32), (70, 301, 48), (301, 64, 33), (33, 70, 301)])
def test_matmul_ignores_what_lies_around_its_operands(
    guards, instruction_set, monkeypatch, dtype, own_matmul, rows, depth, columns
):
    monkeypatch.setattr(instruction_set, "own_matmul", own_matmul)

    def views(height, width):
        for gap in (0, 41):
            yield guards.empty(height + 40, width + gap, dtype=dtype)[:height, :width].random_(-1, 2)
            yield guards.empty(width + 40, height + gap, dtype=dtype).T[:height, :width].random_(-1, 2)

    for a, b in itertools.product(views(rows, depth), views(depth, columns)):
        assert torch.equal(products.matmul(dtype, a, b, guards.empty(rows, columns)).double(), a.double() @ b.double())


@pytest.mark.parametrize("stored", [FP32, BF16, torch.float16])
@both_precisions
def test_matmul_of_few_rows_reads_a_weight_as_it_lies(guards, dtype, stored):
    draw = random.Random(0)
    sizes = [(rows, draw.randint(1, 90), draw.randint(1, 110), 5) for rows in (*range(1, 11), 17, 64, 128)]
    whole_tiles = [(33, 64, 96, 0), (16, 32, 70, 2), (50, 96, 64, 1), (40, 63, 32, 1)]  # of a matrix unit, or nearly
    for rows, depth, columns, gap in sizes + whole_tiles:
        a = guards.empty(rows, depth + 3, dtype=dtype)[:, :depth].random_(-2, 3)
        weight = guards.empty(columns, depth + gap, dtype=stored)[:, :depth].random_(-1, 2)
        out, bias = guards.empty(rows, columns + 2)[:, :columns].fill_(1), guards.empty(columns).random_(-3, 3)
        products.matmul(dtype, a, weight.T, out, bias, accumulate=True)
        assert torch.equal(out.double(), a.double() @ weight.double().T + bias + 1), rows


@both_precisions
@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("rows,depth,columns", [(700, 1700, 90), (300, 70, 1300)])
def test_threads_that_share_a_block_leave_no_strip_out(guards, dtype, threads, rows, depth, columns):
    torch.set_num_threads(threads)
    a, b = (
        guards.empty(rows, depth, dtype=dtype).random_(-1, 2),
        guards.empty(depth, columns, dtype=dtype).random_(-1, 2),
    )
    for out_dtype in {dtype, FP32}:
        out, bias = guards.empty(rows, columns, dtype=out_dtype).fill_(2), guards.empty(columns).random_(-3, 3)
        products.matmul(dtype, a, b, out, bias, accumulate=True)
        assert torch.equal(out, (a.double() @ b.double() + bias + 2).to(out_dtype))


@pytest.mark.parametrize("stored", [BF16, torch.float16])
def test_16_bit_weights_are_exact_operands_in_fp32(guards, instruction_set, monkeypatch, stored):
    monkeypatch.setattr(instruction_set, "own_matmul", True)
    weight = torch.randn(45, 37).to(stored)
    weight[0, :3] = torch.tensor([6e-8, -65504, 0])  # the ends of fp16's range
    assert torch.equal(ops.linear(torch.eye(37), guards.copy(weight), None, (), FP32), weight.float().T)


@both_precisions
@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize(
    "rows,inputs,outputs,rank",
    [(1, 40, 50, 16), (7, 33, 61, 3), (19, 24, 60, 1), (53, 37, 50, 5), (200, 96, 161, 16), (97, 64, 40, 70)],
)
def test_linear_with_adapters(guards, dtype, rate, rows, inputs, outputs, rank):
    token_keys, split = guards.copy(torch.randint(2**32, (rows,))), outputs // 3
    seeds = [DropoutSeed(5, torch.arange(rows)), DropoutSeed(2**32 - 1, token_keys)]
    masks = [reference.dropout(torch.ones(rows, inputs, dtype=FP64), rate, seed) for seed in seeds]
    weight = torch.randn(outputs, inputs).to(dtype)

    def formula(x, a, b, c, d):
        first, second = 2.0 * (x * masks[0]) @ a.T @ b.T, 0.5 * (x * masks[1]) @ c.T @ d.T
        return x @ weight.double().T + torch.cat([first, torch.zeros(rows, 1), second], dim=1)

    factors = [torch.randn(shape) for size in (split, outputs - split - 1) for shape in [(rank, inputs), (size, rank)]]
    for out in {dtype, FP32}:

        def call(m, x, a, b, c, d, out=out):
            adapters = [LoraFactors(a, b, 0, 2.0, rate, seeds[0]), LoraFactors(c, d, split + 1, 0.5, rate, seeds[1])]
            return m.linear(x, weight, None, adapters, out)

        check(guards, dtype, call, formula, torch.randn(rows, inputs).to(dtype), *factors)


@both_precisions
def test_dropout_keeps_its_share_independently_and_ignores_how_tokens_are_split(guards, dtype):
    x = guards.copy(torch.ones(1000, 333, dtype=dtype)).requires_grad_()
    seed = DropoutSeed(3, guards.copy(torch.arange(1000)))
    out = ops.dropout(x, 0.25, seed)
    assert torch.equal(out, reference.dropout(x, 0.25, seed))
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert torch.equal(out[600:], ops.dropout(x[600:], 0.25, DropoutSeed(3, seed.token_keys[600:])))
    dropped, other = out == 0, ops.dropout(x, 0.25, seed.for_site("elsewhere")) == 0
    assert dropped.float().mean() == pytest.approx(0.25, abs=0.003)
    for both in (dropped[1:] & dropped[:-1], dropped[:, 1:] & dropped[:, :-1], dropped & other):
        assert both.float().mean() == pytest.approx(0.25**2, abs=0.002)


@both_precisions
@pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize("rows,width", [(1, 7), (5, 33), (300, 96), (70, 1031)])
def test_add_norm(guards, dtype, centered, rows, width):
    def normed(x, weight):
        x = x - x.mean(1, keepdim=True) if centered else x
        return x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt() * weight

    stream, branch, weight = torch.randn(rows, width) + 3, torch.randn(rows, width).to(dtype), torch.randn(width)
    check(
        guards,
        dtype,
        lambda m, s, b, w, c: m.add_norm(s, [b], w, c, 1e-5, centered, dtype),
        lambda s, b, w, c: (s + b, normed(s + b, w) + c),
        *(stream, branch, weight, torch.randn(width)),
    )
    check(
        guards,
        dtype,
        lambda m, s, a, b, w: m.add_norm(s, [a, b], w, None, 1e-5, centered, dtype),
        lambda s, a, b, w: (s + a + b, normed(s + a + b, w)),
        *(stream, branch, torch.randn(rows, width).to(dtype), weight),
    )
    check(guards, dtype, lambda m, s, w: m.add_norm(s, [], w, None, 1e-5, centered, dtype)[1], normed, stream, weight)


@both_precisions
@pytest.mark.parametrize("rows,groups,size,rest", [(1, 1, 7, 0), (300, 3, 32, 40), (70, 5, 21, 0), (40, 1, 1031, 3)])
def test_group_norm(guards, dtype, rows, groups, size, rest):
    def formula(x, weight):
        parts = [part / (part.square().mean(1, keepdim=True) + 1e-3).sqrt() for part in x.split(size, dim=1)[:groups]]
        return torch.cat([torch.cat(parts, dim=1) * weight, x[:, groups * size :]], dim=1)

    x, weight = torch.randn(rows, groups * size + rest).to(dtype), torch.randn(groups * size)
    for out in {dtype, FP32}:
        check(guards, dtype, lambda m, x, w, out=out: m.group_norm(x, w, size, 1e-3, None, out), formula, x, weight)
    if not rest:
        check(
            guards,
            dtype,
            lambda m, x, w, gate: m.group_norm(x, w, size, 1e-3, gate, dtype),
            lambda x, w, gate: formula(x, w) * gate * gate.sigmoid(),
            *(x, weight, 2 * torch.randn_like(x)),
        )


@both_precisions
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    "heads,pairs",
    [
        (Heads(1, 1, 2), 1),
        (Heads(6, 2, 64), 32),
        (Heads(3, 3, 80), 16),
        (Heads(4, 1, 24), 3),
        (Heads(2, 1, 9), 0),
        (Heads(3, 0, 32), 16),
    ],
)
def test_rope(guards, dtype, shifted, heads, pairs):
    segments = Segments.of_lengths([5, 1, 30, 25, 15], [-1, -1, -1, 2, 2])
    positions, roots = segments.positions, guards.copy(segments.roots)
    angles = positions[:, None] * torch.rand(pairs)
    cos, sin = guards.copy(angles.cos()), guards.copy(angles.sin())

    def formula(qkv):
        def turn(x):
            turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.complex(cos, sin)[:, None]
            return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], dim=2)

        q, k, v = qkv.unflatten(1, (-1, heads.size)).split(heads.counts, dim=1)
        k = torch.cat([doc - doc[0].detach() if shifted else doc for doc in turn(k).split([5, 1, 70])])
        return torch.cat([turn(q), k, v], dim=1).flatten(1)

    qkv = torch.randn(len(positions), sum(heads.widths))
    check(guards, dtype, lambda m, x: m.rope(x, cos, sin, roots if shifted else None, heads, dtype), formula, qkv)


@both_precisions
@pytest.mark.parametrize("rows,width", [(1, 9), (3, 33), (200, 192)])
@pytest.mark.parametrize("kind", ["swiglu", "gelu", "gelu_tanh", "geglu"])
def test_activate(guards, dtype, kind, rows, width):
    def gelu_tanh(x):
        return x * (1 + ((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2

    formula = {
        "geglu": lambda x: gelu_tanh(x[:, :width]) * x[:, width:],
        "swiglu": lambda x: x[:, :width] * x[:, :width].sigmoid() * x[:, width:],
        "gelu": lambda x: x * (1 + (x / 2**0.5).erf()) / 2,
        "gelu_tanh": gelu_tanh,
    }[kind]
    x = torch.randn(rows, width * (2 if kind.endswith("glu") else 1)) * 3
    check(guards, dtype, lambda m, x: m.activate(x, kind), formula, x.to(dtype))
    extremes = torch.tensor([[-1e4, -100, 0, 100, 1e4] * 2], dtype=dtype)
    torch.testing.assert_close(ops.activate(extremes, kind), reference.activate(extremes, kind))


@both_precisions
@pytest.mark.parametrize(
    "tokens,width,vocabulary,cap",
    [(25, 8, 7, None), (37, 33, 501, None), (300, 16, 33_001, None), (25, 8, 7, 30.0), (37, 33, 2501, 2.0)],
)
def test_head_loss(guards, dtype, tokens, width, vocabulary, cap):
    targets, ids = torch.randint(vocabulary, (tokens,)), torch.tensor([2, 0])
    targets[:2] = torch.tensor([vocabulary - 1, 2])
    hidden, bias = torch.randn(tokens, width).to(dtype), torch.randn(vocabulary)
    counts = guards.copy(torch.randint(4, (tokens,)).float())
    weight, values = (torch.randn(n, width) * 0.3 + 0.1 for n in (vocabulary, 2))

    def formula(h, w, b, v):
        logits = h @ w.index_copy(0, ids, v).T + b
        logits = cap * (logits / cap).tanh() if cap else logits
        return -(logits.log_softmax(1)[torch.arange(tokens), targets] * counts).sum()

    def call(m, h, w, b, v):
        return m.head_loss(h, ops.Head(w, b, TrainedRows(ids, v), cap), targets, counts)[0]

    check(guards, dtype, call, formula, hidden, weight, bias, values)
    head = ops.Head(weight.requires_grad_(), bias, TrainedRows(ids, values), cap)
    log_probs = ops.head_loss(hidden.float(), head, targets, counts)[1]
    torch.testing.assert_close(log_probs, reference.head_log_probs(hidden.float(), head, targets))


@both_precisions
@pytest.mark.parametrize("stored", [FP32, BF16, torch.float16])
@pytest.mark.parametrize("tokens,width,vocabulary,cap", [(25, 8, 7, None), (70, 33, 2501, None), (37, 64, 1100, 2.0)])
def test_log_probs_under_a_frozen_head(guards, dtype, stored, tokens, width, vocabulary, cap):
    targets, ids = torch.randint(vocabulary, (tokens,)), torch.tensor([vocabulary - 2, 0])
    targets[:2] = torch.tensor([vocabulary - 1, 0])
    weight, bias = guards.copy((torch.randn(vocabulary, width) * 0.3 + 0.1).to(stored)), torch.randn(vocabulary)

    def formula(hidden, values):
        logits = hidden @ weight.double().index_copy(0, ids, values).T + bias
        return (cap * (logits / cap).tanh() if cap else logits).log_softmax(1)[torch.arange(tokens), targets]

    def call(m, hidden, values):
        return m.head_log_probs(hidden, ops.Head(weight, bias, TrainedRows(ids, values), cap), targets)

    check(guards, dtype, call, formula, torch.randn(tokens, width).to(dtype), torch.randn(2, width) * 0.3)


def test_a_frozen_head_keeps_a_tiny_loss_and_a_huge_one(guards):
    weight = torch.tensor([[1.0], [0.0], [-1.0]])
    for hidden, target, loss in ((30.0, 0, math.exp(-30)), (30.0, 2, 60.0), (500.0, 2, 1000.0)):
        assert plain_head_loss(torch.tensor([[hidden]]), weight, [target]).item() == pytest.approx(
            loss, rel=1e-5, abs=0
        )


@both_precisions
@pytest.mark.parametrize("shape", [(7, 9), (40, 40), (33, 150), (200, 70), (130, 190)], ids=str)
def test_muon(guards, instruction_set, monkeypatch, dtype, shape):
    """Real gradients have a few directions that are a thousand times the others."""
    monkeypatch.setattr(instruction_set, "own_matmul", True)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    grad = left * torch.logspace(0, -3, len(right)) @ right
    start, mean, scale, momentum = torch.randn(shape) / 100, 0.3 * grad, torch.tensor(0.7), torch.tensor(0.9)

    def after(muon, tensors, applies=True):
        muon(*([x] for x in tensors), MuonStep(0.1, 0.2, scale, momentum, torch.tensor(applies), dtype))
        return tensors[0], tensors[2]

    moved = 0.9 * mean.double() + 0.1 * 0.7 * grad.double()
    x = 0.1 * 0.7 * grad.double() + 0.9 * moved
    x = x / x.norm()
    for _ in range(5):
        x = 3.4445 * x + (-4.775 * x @ x.T + 2.0315 * x @ x.T @ x @ x.T) @ x
    exact = start.double() * (1 - 0.1 * 0.2) - 0.1 * 0.2 * max(shape) ** 0.5 * x, moved
    ours = after(ops.muon, [guards.copy(x) for x in (start, grad, mean)])
    plain = after(orthogonal.muon, [x.clone() for x in (start, grad, mean)])
    for triple, precision in zip(zip(ours, plain, exact, strict=True), (dtype, FP32), strict=True):
        assert_as_good(*triple, precision)
    assert all(map(torch.equal, after(ops.muon, [start.clone(), grad * torch.nan, mean.clone()], False), (start, mean)))


def plain_head_loss(hidden, weight, targets):
    return ops.head_loss(hidden, ops.Head(weight), torch.tensor(targets), torch.ones(len(targets)))[0]


def test_head_loss_holds_only_a_chunk_of_logits(guards):
    tokens, vocabulary = 2048, 33_001
    plain_head_loss(torch.randn(tokens, 8), torch.randn(vocabulary, 8), [0] * tokens)
    assert max(map(len, guards.buffers)) < tokens * vocabulary * 4 / 7


@pytest.mark.parametrize("count", [1, 33, 40_001])
def test_adamw_with_clipping(guards, count):
    start, grads = torch.randn(count), [torch.randn(count) * size for size in (5, 0.01, 2, 1e-6, 3)]

    def with_torch(dtype):
        weight = start.to(dtype, copy=True).requires_grad_()
        optimizer = torch.optim.AdamW([weight], lr=0.1, betas=(0.9, 0.95), weight_decay=0.1)
        for grad in grads:
            weight.grad = grad.to(dtype, copy=True)
            torch.nn.utils.clip_grad_norm_([weight], 1.0)
            optimizer.step()
        return weight.detach(), optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]

    ours = [guards.copy(x) for x in (start, torch.zeros(count), torch.zeros(count))]
    for number, grad in enumerate(map(guards.copy, grads), 1):
        scale = min(1.0, 1 / (ops.global_norm([grad]).item() + 1e-6))
        step = AdamWStep(0.1, 0.9, 0.95, 1e-8, 0.1, *map(torch.tensor, (scale, number, True)))
        ops.adamw([ours[0]], [AdamWState(grad, *ours[1:])], step)
    for triple in zip(ours, with_torch(FP32), with_torch(FP64), strict=True):
        assert_as_good(*triple, FP32)


@pytest.mark.parametrize("threads", [1, 2, 3, 16, 64])
@pytest.mark.one_in(2)
def test_any_number_of_threads(guards, instruction_set, monkeypatch, threads):
    torch.set_num_threads(threads)
    check_attention(guards, BF16, Heads(2, 1, 32), [700])
    check_attention(guards, FP32, Heads(2, 2, 24), [451, 3, 130])
    check_attention(guards, BF16, Heads(2, 1, 32), [500, 70, 1, 33, 90], [-1, 0, 1, 1, 0])
    check_attention(guards, FP32, Heads(2, 1, 24), [21, *[17] * 40], [-1, *[0] * 40], torch.arange(5, 701, 2))
    for dtype, shape in itertools.product((FP32, BF16), [(700, 130, 200), (2101, 20, 30), (5, 2101, 30)]):
        test_linear(guards, instruction_set, monkeypatch, dtype, True, *shape)
    test_linear_with_adapters(guards, BF16, 0.3, 200, 96, 161, 16)
    test_add_norm(guards, FP32, True, 300, 96)


@both_precisions
def test_nan_reaches_the_loss(guards, dtype):
    qkv = torch.randn(20, 24).to(dtype)
    qkv[3, 9] = math.nan  # a key
    mixed = ops.attention(qkv, Segments.of_lengths([20]), Heads(1, 1, 8))
    hidden = ops.activate(mixed, "swiglu")
    assert plain_head_loss(hidden, torch.randn(50, 4), [0] * 20).isnan()


def test_bad_indices_never_reach_a_kernel(guards):
    assert plain_head_loss(torch.randn(1, 4), torch.randn(5, 4), [4]) > 0
    with pytest.raises(IndexError, match="vocabulary"):
        plain_head_loss(torch.randn(1, 4), torch.randn(5, 4), [5])
    qkv, heads = torch.randn(4, 6), Heads(1, 1, 2)
    with pytest.raises(ValueError, match=r"\(4,\), not"):
        ops.attention(qkv, Segments.of_lengths([9]), heads)
    with pytest.raises(ValueError, match="in order"):
        ops.attention(qkv, Segments.of_lengths([4]), heads, torch.tensor([2, 1]))
    with pytest.raises(IndexError):
        ops.attention(qkv, Segments.of_lengths([4]), heads, torch.tensor([2, 4]))
