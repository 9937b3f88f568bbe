"""Trains a tokenizer in a process of its own, because nothing can interrupt the library's call.

The child runs this file as a script, so it imports nothing of nanotrain. It reads pickles from its parent: the
tokenizer with its trainer, each text, and None. It writes the trained tokenizer's JSON.
"""

import contextlib
import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any


def train(tokenizer: Any, trainer: Any, texts: Iterable[str]) -> str:
    """Raises CalledProcessError if the child dies. Whatever else ends this call ends the child too."""
    child = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # Ctrl-C is the parent's to answer
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same on Windows
    )
    assert child.stdin and child.stdout
    try:
        for message in itertools.chain([(tokenizer, trainer)], texts, [None]):
            try:
                pickle.dump(message, child.stdin)
                child.stdin.flush()
            except OSError:  # it has died, and its exit status tells why
                break
        definition = child.stdout.read()
        if child.wait():
            raise subprocess.CalledProcessError(child.returncode, child.args)
        return definition.decode()
    finally:
        child.kill()
        child.wait()
        child.stdout.close()
        with contextlib.suppress(OSError):
            child.stdin.close()


def _received() -> Any:
    try:
        return pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the parent is gone
        os._exit(1)


def _texts() -> Iterator[str]:
    yield from iter(_received, None)
    threading.Thread(target=_received, daemon=True).start()  # nothing more comes: it waits for the parent's death


def _main() -> None:
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)  # the progress bar prints to both
        tokenizer, trainer = _received()
        tokenizer.train_from_iterator(_texts(), trainer)
        result.write(tokenizer.to_str().encode())
    os._exit(0)  # a usual exit would wait for standard input, which that thread holds


if __name__ == "__main__":
    _main()
