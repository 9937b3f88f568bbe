"""Runs a command in several gloo processes on loopback."""

import functools
import os
import socket

import torch
from commands import assert_close_metrics, weights
from processes import Process

FP32 = ["--precision", "fp32", "--threads", 1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def as_rank(rank, size, port, *hooks):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    for hook in filter(None, hooks):
        hook()


def started(tmp_path, command, *arguments, size=2, on_each=None, on_last=None):
    port = free_port()
    setups = [
        functools.partial(as_rank, rank, size, port, on_each, on_last if rank == size - 1 else None)
        for rank in range(size)
    ]
    return [Process(tmp_path / f"log{n}", command, *arguments, before=setup) for n, setup in enumerate(setups)]


def together(tmp_path, command, *arguments, status=0, **options):
    ranks = started(tmp_path, command, *arguments, **options)
    assert [rank.wait() for rank in ranks] == [status] * len(ranks), [rank.printed for rank in ranks]
    assert "Result" not in ranks[1].printed and "step " not in ranks[1].printed
    return ranks[0].printed


def assert_matches(out, expected):
    assert_close_metrics(out, expected, 1e-5)
    torch.testing.assert_close(weights(out / "final"), weights(expected / "final"), atol=1e-5, rtol=0)
