"""A stand-in for a CUDA graph that computes: it repeats torch's ops on the same tensors."""

import contextlib

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from nanotrain.train import graphs


class Recording(TorchDispatchMode):
    """As in a CUDA graph, Python does not run again and numbers stay as they were."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.ops, self.is_fresh = [], True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value"
        self.ops.append((op, args, kwargs or {}, op(*args, **kwargs or {})))
        return self.ops[-1][-1]

    @torch.no_grad()
    def replay(self):
        Recording.replays += 1
        for op, args, kwargs, kept in [] if self.is_fresh else self.ops:  # recording has done the work once
            for old, new in zip(pytree.tree_leaves(kept), pytree.tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        self.is_fresh = False


@contextlib.contextmanager
def on_a_card(monkeypatch, unused_bytes, peak_bytes=0):
    answers = {"mem_get_info": (unused_bytes, 0), "max_memory_reserved": peak_bytes, "graph_pool_handle": None}
    answers |= {"synchronize": None, "reset_peak_memory_stats": None}
    answers |= dict.fromkeys(["Stream", "set_stream", "default_stream"])
    reserved = iter(range(1, 10**6))
    with monkeypatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        patch.setattr(torch.cuda, "memory_reserved", lambda device: next(reserved))
        patch.setattr(torch.cuda, "CUDAGraph", Recording)
        patch.setattr(torch.cuda, "graph", lambda graph, pool, stream, **options: graph)
        patch.setattr(graphs, "run_on", lambda device: True)
        patch.setattr(Recording, "replays", 0)
        yield
