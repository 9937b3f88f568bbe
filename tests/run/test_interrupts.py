"""Ctrl-C and other ends while a tokenizer trains. Its process is held stopped, so only the signal can end the wait."""

import io
import os
import pickle
import signal
import subprocess
import sys
import threading

import pytest
import tokenizers
from commands import refused, run, sentences, status_of

import nanotrain
from nanotrain.data.tokenizer import bpe, bpe_worker

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture
def children(monkeypatch):
    started, popen = [], subprocess.Popen

    def watched(command, **options):
        child = popen(command, **options)
        started.extend([child] if bpe_worker.__file__ in command else [])
        return child

    monkeypatch.setattr(subprocess, "Popen", watched)
    return started


def after_the_last_text(monkeypatch, action):
    dump = pickle.dump

    def watched(value, file):
        dump(value, file)
        if value is None:
            action()

    monkeypatch.setattr(pickle, "dump", watched)


@pytest.mark.parametrize("caller", ["command", "python"])
def test_ctrl_c_ends_the_training_and_the_same_command_goes_on(tmp_path, pretraining, children, monkeypatch, caller):
    def interrupt():
        children[0].send_signal(signal.SIGSTOP)
        threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()

    out, earlier = tmp_path / "out", signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        after_the_last_text(patch, interrupt)
        if caller == "command":
            assert status_of("pretrain", *pretraining, "--out", out) == 130
        else:
            with pytest.raises(KeyboardInterrupt):
                nanotrain.pretrain(pretraining[1], model=pretraining[3], out=out)
    signal.signal(signal.SIGINT, earlier)
    assert children[0].returncode == -signal.SIGKILL and os.listdir(out / "data") == ["prepared.json"]
    run("pretrain", *pretraining, "--out", out)


def test_a_killed_trainer_is_reported(tmp_path, pretraining, children, monkeypatch, capsys):
    after_the_last_text(monkeypatch, lambda: children[0].kill())
    assert "ended with status -9" in refused(capsys, "prepare", *pretraining[:4], "--out", tmp_path / "out")


def test_the_trainer_leaves_quietly_when_its_parent_is_gone():
    pickle.dump((tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.trainers.BpeTrainer()), sent := io.BytesIO())
    done = subprocess.run([sys.executable, "-P", bpe_worker.__file__], input=sent.getvalue(), capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (1, b"", b"")


def test_the_tokenizer_is_the_one_that_the_library_trains_in_this_process(monkeypatch):
    texts = [*sentences(200), "", "caf\u00e9 \u4e2d\u6587\r\n\0"]
    found = bpe.train_bpe(texts, 330)

    def train_here(tokenizer, trainer, texts):
        tokenizer.train_from_iterator(texts, trainer)
        return tokenizer.to_str()

    monkeypatch.setattr(bpe_worker, "train", train_here)
    assert found.definition == bpe.train_bpe(texts, 330).definition
