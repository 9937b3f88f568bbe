"""The ops that have Triton kernels, on odd shapes: with the kernels, and with what stands in where one fails.

Without a card the kernels run in Triton's interpreter, which has no bf16 arithmetic.
"""

import dataclasses
import importlib.util

import pytest
import torch

from nanotrain.ops import cuda, quantized, reference
from nanotrain.ops.arguments import AdamWState, AdamWStep, DropoutSeed, Head, LoraFactors, TrainedRows
from nanotrain.ops.cuda import checked

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROUNDING = {torch.float32: 1e-5 if DEVICE.type == "cpu" else 2e-3, torch.float16: 2e-3}  # TF32 on a card


@pytest.fixture(autouse=True)
def on_the_device():
    with DEVICE:
        yield


@pytest.fixture(autouse=True)
def fp8_is_rounded_as_on_a_card(monkeypatch):
    """The interpreter does not round to the nearest even value."""
    if DEVICE.type == "cpu" and importlib.util.find_spec("triton"):
        from triton.runtime import interpreter

        own = interpreter._convert_float

        def convert(values, source, target, rounding):
            if target.name != "fp8e4nv":
                return own(values, source, target, rounding)
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

        monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.fixture(params=["load", "reference"])
def either_way(request, monkeypatch):
    if request.param == "load":
        pytest.importorskip("triton")
        monkeypatch.setattr(checked, "chosen", lambda name, *_: checked.KERNELS[name].load())
    else:
        monkeypatch.setattr(checked, "chosen", lambda name, *_: checked.KERNELS[name].reference)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_same_with_gradients(found, expected, inputs, tolerance):
    upstream = torch.randn_like(found)
    ours, theirs = ([y, *torch.autograd.grad(y, inputs, upstream.to(y.dtype))] for y in (found, expected))
    for value, wanted in zip(ours, theirs, strict=True):
        assert (value - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("name", checked.KERNELS)
def test_each_kernel_passes_its_own_check_which_a_wrong_one_would_not(name):
    pytest.importorskip("triton")
    kernel = checked.KERNELS[name]
    kernel.check(DEVICE, torch.float16)

    def nearly(*arguments):
        result = kernel.reference(*arguments)
        changed = arguments[0] if result is None else result[0] if isinstance(result, tuple) else result
        changed.view(-1)[::50] = 0
        return result

    nearly.__name__ = name
    with pytest.raises(ArithmeticError), torch.device("cpu"):
        dataclasses.replace(kernel, reference=nearly).check(DEVICE, torch.float16)


def test_a_kernel_that_fails_gives_way_with_one_warning(monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("no C compiler\nand pages of code")

    monkeypatch.setattr(checked.Kernel, "check", broken)
    chosen = [checked.chosen("expand_int4", torch.device("cuda", 77), torch.float16) for _ in range(2)]
    assert chosen == [checked.KERNELS["expand_int4"].reference] * 2
    (warning,) = capsys.readouterr().err.splitlines()
    assert "expand_int4" in warning and "no C compiler" in warning and "pages" not in warning


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize(
    "tokens,inputs,ranks,rates,kind",
    [
        (1, 7, [1], [0.4], None),
        (67, 300, [4, 17], [0.2, 0.2], None),
        (270, 33, [64, 64], [0.1, 0.1], "int8"),
        (19, 75, [8, 8], [0, 0], "int4"),
        (19, 40, [8, 3], [0.5, 0], None),
        (5, 2100, [], [], "int4"),
        (5, 2100, [], [], "int8"),
    ],
)
@pytest.mark.one_in(3)
def test_a_linear_with_adapters_is_the_reference(either_way, dtype, tokens, inputs, ranks, rates, kind):
    x, bias, weight = torch.randn(tokens, inputs).to(dtype).requires_grad_(), leaf(29), torch.randn(29, inputs)
    weight = quantized.KINDS[kind](weight) if kind else weight
    token_keys, places = torch.randint(2**32, (tokens,)), [(20, 9), (0, 11)]  # no adapter has the rows between
    adapters = [
        LoraFactors(leaf(rank, inputs), leaf(width, rank), first, 0.3, rate, DropoutSeed(2**32 - 1 - first, token_keys))
        for rank, rate, (first, width) in zip(ranks, rates, places, strict=False)
    ]
    found = cuda.linear.linear(x, weight, bias, adapters, torch.float32)
    expected = reference.linear(x.double(), weight, bias, adapters, torch.float64)
    trained = [x, bias, *(factor for adapter in adapters for factor in adapter[:2])]
    assert_same_with_gradients(found, expected, trained, ROUNDING[dtype])


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize(
    "vocabulary,chunk,has_rows,cap",
    [(3, 99, False, None), (301, 5, True, None), (8200, 7, False, None), (301, 7, True, 2.0)],
)
def test_the_head_in_one_go_is_the_reference(either_way, monkeypatch, dtype, vocabulary, chunk, has_rows, cap):
    monkeypatch.setattr(cuda.loss, "head_chunk_rows", lambda *_, **__: chunk)
    hidden, bias = (torch.randn(13, 24) / 3).to(dtype).requires_grad_(), leaf(vocabulary)
    offset = 50 * (dtype == torch.float16 and not cap)  # as Pythia's
    weight = (torch.randn(vocabulary, 24) + offset).requires_grad_()
    targets, counts = torch.randint(vocabulary, (13,)), torch.randint(300, (13,)).float()
    rows = TrainedRows(torch.tensor([7, 2]), weight[:2].detach().requires_grad_()) if has_rows else None
    found, log_probs = cuda.loss.head_loss(hidden, Head(weight, bias, rows, cap), targets, counts)
    expected, exact = reference.head_loss(hidden.double(), Head(weight, bias, rows, cap), targets, counts)
    assert (log_probs - exact).norm() <= ROUNDING[dtype] * exact.norm() and not log_probs.requires_grad
    trained = [hidden, weight, bias, *([rows.values] if rows else [])]
    assert_same_with_gradients(found, expected, trained, ROUNDING[dtype])


def test_a_bf16_head_gets_its_gradient_in_the_backward_pass():
    hidden, weight = ((torch.randn(rows, 24) / 3).bfloat16().requires_grad_() for rows in (13, 301))
    rest = Head(weight), torch.randint(301, (13,)), torch.rand(13)
    found, expected = cuda.loss.head_loss(hidden, *rest)[0], reference.head_loss(hidden.double(), *rest)[0]
    assert_same_with_gradients(found, expected, [hidden, weight], 2**-7)


@pytest.mark.parametrize("applies", [True, False])
def test_bf16_adamw_rounds_as_the_reference_does(either_way, applies):
    ours = [torch.randn(4099).abs().bfloat16() for _ in range(4)]
    theirs = [tensor.clone() for tensor in ours]
    step = AdamWStep(torch.tensor(1e-3), 0.9, 0.999, 1e-8, 0.1, *map(torch.tensor, (0.3, 2, applies)))
    cuda.adamw.adamw_bf16(ours[0], AdamWState(*ours[1:]), step, 2**32 - 5)
    reference.adamw_bf16(theirs[0], AdamWState(*theirs[1:]), step, 2**32 - 5)
    for found, expected in zip(ours, theirs, strict=True):
        assert (found != expected).sum() <= 2 * applies  # fp32's last bit can decide a draw
        torch.testing.assert_close(found, expected)


def assert_is_the_cast_of(weight, cast):
    for found, expected in zip(cast, reference.weight_to_fp8(weight), strict=True):
        assert torch.equal(found.float(), expected.float())


def test_a_weight_in_fp8_does_not_depend_on_the_guess_of_its_unit(either_way):
    weight = torch.empty(130, 70)
    for factor in (0, 1e-3, 1e-3, 200, 1):
        assert_is_the_cast_of(weight.normal_().mul_(factor), cuda.linear.weight_to_fp8(weight))


def test_the_update_renews_a_cast_whether_or_not_its_unit_changes(either_way):
    weight, *state = (torch.randn(130, 70).abs().bfloat16() for _ in range(4))
    cast, units = reference.weight_to_fp8(weight), set()
    for lr, applies in ((1e-2, True), (50.0, False), (50.0, True)):
        step = AdamWStep(torch.tensor(lr), 0.9, 0.95, 1e-8, 0, *map(torch.tensor, (1.0, 2, applies)))
        cuda.adamw.adamw_bf16_and_cast(weight, AdamWState(*state), step, 7, cast)
        assert_is_the_cast_of(weight, cast)
        units.add(cast[2].item())
    assert len(units) == 2
