"""Stands in for Transformer Engine on a CPU, and keeps its rules. It records how it was called."""

import contextlib
import sys
import types

import torch
import torch.nn.functional as F
from torch.utils import checkpoint as torch_checkpoint

from nanotrain.model import fp8

calls = set()  # (name, the keywords given); a name is relative to transformer_engine
products = []  # the recipe under which each ran
_context = None  # the recipe, and the layers that have run


def _recorded(name, keywords):
    calls.add((name, tuple(sorted(keywords))))


class _Recipe:
    def __init__(self, **keywords):
        _recorded(f"common.recipe.{type(self).__name__}", keywords)


class DelayedScaling(_Recipe):
    pass


class Float8CurrentScaling(_Recipe):
    pass


def _as_fp8(x):
    unit = x.detach().abs().max().float() / 448
    return x + ((x / unit).to(torch.float8_e4m3fn).float() * unit - x).to(x.dtype).detach()


class Linear(torch.nn.Module):
    def __init__(self, **keywords):
        super().__init__()
        _recorded("pytorch.Linear", keywords)
        self.shape = keywords["out_features"], keywords["in_features"]
        self.weight = torch.nn.Parameter(torch.full(self.shape, torch.nan, dtype=keywords["params_dtype"]))
        assert keywords["bias"] is False

    def get_extra_state(self):
        raise AssertionError("this would be a pickle")

    def forward(self, x):
        recipe, seen = _context
        assert self.weight.shape == self.shape and not any(size % 16 for size in (*self.shape, len(x)))
        assert self not in seen and (torch.is_autocast_enabled("cpu") or x.dtype == self.weight.dtype)
        seen.add(self)
        products.append(recipe)
        return F.linear(_as_fp8(x), _as_fp8(self.weight)) if recipe else F.linear(x, self.weight)


@contextlib.contextmanager
def _within(recipe):
    global _context
    before, _context = _context, (recipe, set())
    try:
        yield
    finally:
        _context = before


def autocast(**keywords):
    _recorded("pytorch.autocast", keywords)
    return _within(keywords["recipe"] if keywords["enabled"] else None)


def checkpoint(function, *arguments, **keywords):
    _recorded("pytorch.checkpoint", keywords)
    recipe = _context[0]
    if not isinstance(function, torch.nn.Module):  # in a module, the real one finds none of its layers
        keywords["context_fn"] = lambda: (contextlib.nullcontext(), _within(recipe))
    return torch_checkpoint.checkpoint(function, *arguments, **keywords)


def is_fp8_available(**keywords):
    _recorded("pytorch.is_fp8_available", keywords)
    return True, ""


def install(monkeypatch):
    calls.clear()
    products.clear()
    root, common = types.ModuleType("transformer_engine"), types.ModuleType("fp8.common")
    root.pytorch = common.recipe = sys.modules[__name__]
    for name, module in {"": root, ".pytorch": root.pytorch, ".common": common}.items():
        monkeypatch.setitem(sys.modules, f"transformer_engine{name}", module)
    monkeypatch.setattr(fp8, "_runs_on", lambda device: True)
