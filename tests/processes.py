"""Runs a command in a process of its own, forked from a server that has done the slow imports."""

import multiprocessing
import os
import sys

import pytest
from commands import status_of

_FOR_SHARDING = ["torch._dynamo", "torch.distributed.fsdp"]
_PRELOADED = ["nanotrain.cli", "nanotrain.jobs.pretrain", "nanotrain.jobs.finetune", "pytest", *_FOR_SHARDING]


def _main(log, before, command, arguments):
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(file, 1)
    os.dup2(file, 2)
    if before:
        before()
    sys.exit(status_of(command, *arguments))


class Process:
    """`before` is a picklable function, which runs in the new process ahead of the command."""

    def __init__(self, log, command, *arguments, before=None):
        if sys.platform == "win32":
            pytest.skip("needs fork and POSIX signals")
        self.log, context = log, multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._process = context.Process(target=_main, args=(log, before, command, arguments), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def wait(self):
        """The exit status, which is negative for a signal that killed it."""
        self._process.join(300)
        if self._process.exitcode is None:
            self._process.kill()
            raise TimeoutError(self.printed)
        assert "Traceback" not in self.printed, self.printed
        return self._process.exitcode

    @property
    def printed(self):
        return self.log.read_text()
