"""`nanotrain serve` in a process of its own, on a free loopback port."""

import contextlib
import os
import re
import signal
import time

from processes import Process


@contextlib.contextmanager
def serving(log, *flags, before=None):
    """Yields the address. The server must still run at the end."""
    log.write_text("")
    process = Process(log, "serve", *flags, "--port", 0, before=before)
    while not (found := re.search(r"at (http\S+/v1)\n", process.printed)):
        assert process._process.is_alive(), process.printed
        time.sleep(0.02)
    try:
        yield found[1]
    finally:
        os.kill(process.pid, signal.SIGTERM)
        process._process.join(60)
    assert process._process.exitcode == -signal.SIGTERM
