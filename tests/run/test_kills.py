"""SIGKILL at random moments. NANOTRAIN_TEST_KILLS sets how many."""

import functools
import os
import random
import re
import signal
import sys
import threading

import pytest
from commands import assert_same_run, metrics, run, write_text
from processes import Process

KILLS = int(os.environ.get("NANOTRAIN_TEST_KILLS", 8))
# A phase is told by the files that it touches: a pattern, how many touches may pass, and the longest wait after that.
PREPARING = (r"tokenizer|\.tokens|\.txt$|examples\.jsonl|run\.json|prepared", 25, 0.002)
STEPPING = (r"metrics\.jsonl", 1, 0.03)
SAVING = (r"step-\d+\.nanotrain-partial", 60, 0.002)
EXPORTING = (r"summary|loss\.png|out/final", 20, 0)


def kill_at(pattern, touches, wait):
    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def watch(event, arguments):
        nonlocal touches
        if event in ("open", "os.rename", "os.remove", "os.mkdir") and re.search(pattern, str(arguments[0])):
            touches -= 1
            if touches == 0:
                threading.Timer(wait, kill).start() if wait else kill()

    sys.addaudithook(watch)


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_a_run_killed_again_and_again_ends_as_an_uninterrupted_one(tmp_path, pretraining, finetuning, command):
    if command == "pretrain":
        mix = [f"{pretraining[1]}@3", f"{write_text(tmp_path / 'other.txt', 60, seed=1)}@1"]
        arguments = ["--data", *mix, *pretraining[2:]]
    else:
        arguments = [*finetuning, "--lora-dropout", 0.2, "--eval-fraction", 0.2]
    steps, out, draw = 8 * KILLS, tmp_path / "out", random.Random(command)
    arguments += ["--steps", steps, "--save-every", 2, "--eval-every", 5, "--threads", 2]
    run(command, *arguments, "--out", tmp_path / "whole")

    edge = KILLS // 4
    middle = [[STEPPING, SAVING][number % 2] for number in range(KILLS - 2 * edge)]
    for pattern, most, longest in [PREPARING] * edge + middle + [EXPORTING] * edge:
        before = functools.partial(kill_at, pattern, draw.randint(1, most), draw.uniform(0, longest))
        process = Process(tmp_path / "log", command, *arguments, "--out", out, before=before)
        assert process.wait() == -signal.SIGKILL, process.printed
        assert "warning" not in process.printed.replace("warning: the held-out loss never fell", "")
        assert not (out / "final").exists()
    run(command, *arguments, "--out", out)
    assert_same_run(out, tmp_path / "whole")
    assert [line["step"] for line in metrics(out)] == list(range(1, steps + 1))
    assert not list(out.rglob("*partial*"))
