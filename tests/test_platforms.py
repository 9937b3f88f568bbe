"""What differs on macOS and Windows, with their behaviour stood in for. On Windows itself, it is the real one."""

import errno
import io
import json
import os
import pathlib
import signal
import subprocess
import sys
import types

import psutil
import pytest
import torch
from commands import assert_same_run, refused, run, write_rows
from other_builds import BUILD
from shared_data import ROOT

from nanotrain import cli
from nanotrain.common import UserError, console, files
from nanotrain.data.corpus import token_file
from nanotrain.ops.cpu import library
from nanotrain.run import monitor
from nanotrain.train import machine

IS_WINDOWS, CPU = sys.platform == "win32", torch.device("cpu")


def as_on(platform, monkeypatch, *modules):
    """Only our own modules are told."""
    for module in modules:
        monkeypatch.setattr(module, "sys", types.SimpleNamespace(**vars(sys) | {"platform": platform}))


@pytest.fixture
def held(monkeypatch):
    """Files that another program has open. Windows moves or replaces neither them nor a folder with one in it."""
    opened, replace = [], pathlib.Path.replace

    def as_windows_replaces(path, target):
        is_held = any(pathlib.Path(f.name).is_relative_to(p) for f in opened if not f.closed for p in (path, target))
        if is_held or target.is_dir():
            raise PermissionError(errno.EACCES, "Access is denied", str(path))
        return replace(path, target)

    def hold(path):
        opened.append(path.open("rb"))
        return opened[-1]

    if not IS_WINDOWS:
        as_on("win32", monkeypatch, files, token_file)
        monkeypatch.setattr(pathlib.Path, "replace", as_windows_replaces)
    monkeypatch.setattr(files, "time", types.SimpleNamespace(sleep=lambda seconds: None))
    yield hold
    for file in opened:
        file.close()


def test_a_file_is_replaced_once_a_virus_scanner_lets_go(tmp_path, held, monkeypatch):
    files.write_json(tmp_path / "a.json", {"a": 1})
    scanner = held(tmp_path / "a.json")
    monkeypatch.setattr(files.time, "sleep", lambda seconds: scanner.close())
    files.write_json(tmp_path / "a.json", {"a": 2})
    assert (tmp_path / "a.json").read_bytes() == b'{\n  "a": 2\n}\n'


@pytest.mark.usefixtures("plots")
def test_a_run_outlives_an_open_plot_and_checkpoint(tmp_path, pretraining, held, capsys):
    flags, out = [*pretraining, "--save-every", 1, "--keep", 1], tmp_path / "out"
    run("pretrain", *flags, "--out", tmp_path / "whole")
    run("pretrain", *flags, "--out", out, "--stop-after-minutes", 1e-9)
    (out / "loss.png").write_bytes(b"shown")
    held(out / "loss.png"), held(out / "checkpoints/step-1/model.safetensors")
    run("pretrain", *flags, "--out", out)
    assert_same_run(out, tmp_path / "whole")
    assert "loss.png is open in another program" in capsys.readouterr().err
    assert sorted(path.stem for path in (out / "checkpoints").iterdir()) == ["step-1", "step-6"]


def test_answers_wait_for_a_spreadsheet_to_be_closed(tmp_path, base_model, held, capsys):
    data, out = write_rows(tmp_path / "new.jsonl", [{"prompt": "The cat"}]), tmp_path / "answers.csv"
    out.write_text("earlier")
    flags, spreadsheet = ["--model", base_model, "--data", data, "--max-new-tokens", 2, "--out", out], held(out)
    assert "Close the program that has it open" in refused(capsys, "generate", *flags, "--overwrite")
    assert out.read_text() == "earlier"
    spreadsheet.close()
    run("generate", *flags, "--overwrite")
    assert out.read_text(encoding="utf-8").startswith("prompt,prediction")


def test_an_export_fills_an_empty_folder(tmp_path, base_model, held):
    (tmp_path / "out").mkdir()
    run("export", "--model", base_model, "--out", tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").is_file()


def test_token_files_that_a_run_reads_stay_where_they_are(saved, held):
    free, read = saved("a.tokens", "a"), saved("b.tokens", "b")
    reader = held(read)
    with pytest.raises(UserError, match="a live run is reading"):
        token_file.moving([free, read])
    reader.close()
    with token_file.moving([free, read]):
        assert free.exists() and read.exists()


def test_macos_flushes_the_drives_own_cache(saved, monkeypatch):
    calls = []
    as_on("darwin", monkeypatch, files)
    fcntl = types.SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda descriptor, command: calls.append(command))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    files.sync(saved("a", "a"))
    assert calls == [51]


def test_only_a_folder_may_refuse_to_be_synced(tmp_path, saved, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", refuse)
    files.sync(tmp_path)
    with pytest.raises(OSError):
        files.sync(saved("a", "a"))


@pytest.mark.parametrize("platform,swap,expected", [("darwin", 0, 13), ("win32", 4, 7), ("win32", None, 3)])
def test_free_memory(tmp_path, monkeypatch, platform, swap, expected):
    def swap_memory():
        if swap is None:
            raise RuntimeError("Performance counters may be disabled")
        return types.SimpleNamespace(free=swap)

    as_on(platform, monkeypatch, machine)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=16, wired=3, available=2))
    monkeypatch.setattr(psutil, "swap_memory", swap_memory)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: types.SimpleNamespace(rss=1))
    assert machine.free_memory(CPU, tmp_path / "absent", tmp_path / "absent") == expected


def test_ctrl_break_asks_a_run_to_stop(monkeypatch):
    if not IS_WINDOWS:
        as_on("win32", monkeypatch, monitor)
        monkeypatch.setattr(signal, "SIGBREAK", signal.SIGUSR1, raising=False)
    with monitor.StopRequests(None).listening() as stop:
        signal.raise_signal(signal.SIGBREAK)
    assert stop.status == 128 + signal.SIGBREAK


def test_redirected_output_is_utf8_on_windows(tmp_path, base_model, monkeypatch):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "The cat", "response": "\u732b"}] * 2)
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    for name in ("stdin", "stdout"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True))
    as_on("win32", monkeypatch, console)
    assert (
        cli.run("evaluate", ["--model", str(base_model), "--data", str(data), "--answers", "--max-new-tokens=2"]) == 0
    )
    assert "\u732b".encode() in sys.stdout.buffer.getvalue()


def test_no_file_is_opened_in_the_systems_encoding(tmp_path, finetuning):
    out = tmp_path / "\u732b run"
    jobs = [["finetune", *map(str, finetuning), "--out", str(out)], ["export", "--model", str(out), "--gguf"]]
    program = f"from nanotrain import cli\nfor name, *flags in {jobs!a}: assert not cli.run(name, flags)"
    command = [sys.executable, "-X", "warn_default_encoding", "-W", "always::EncodingWarning", "-c", program]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stderr.decode(errors="replace")
    places = [line.partition(": EncodingWarning")[0] for line in printed.splitlines() if ": EncodingWarning" in line]
    assert not [place for place in places if "nanotrain" in pathlib.Path(place).parts[-4:]]
    assert json.loads((out / "summary.json").read_bytes())["hardware"]["name"]


@pytest.mark.parametrize(
    "platform,word,typed",
    [("win32", r"C:\runs\a", r"C:\runs\a"), ("win32", "my runs", '"my runs"'), ("darwin", "my runs", "'my runs'")],
)
def test_a_suggested_command_suits_the_shell(monkeypatch, platform, word, typed):
    as_on(platform, monkeypatch, console)
    assert console.quoted(word) == typed


def test_each_wheels_libraries_are_those_that_its_system_loads(monkeypatch):
    for target in BUILD["WHEELS"].values():
        as_on(target.system, monkeypatch, library)
        assert "portable" in target.instruction_sets
        assert all(target.library_name(name) == library.file_name(name) for name in target.instruction_sets)


@pytest.mark.parametrize("compiler", ["no-such-compiler", sys.executable])
def test_zig_is_asked_for_where_no_compiler_works(tmp_path, compiler):
    program = "from setuptools import build_meta; print(build_meta.get_requires_for_build_wheel())"
    for name in ("setup.py", "kernels/build.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    environment = os.environ | {"CXX": compiler}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, check=True
    )
    assert b"ziglang" in done.stdout.splitlines()[-1]
