import os

# Before torch starts: test processes share the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import collections
import ctypes
import functools
import gc
import shutil

import commands
import hub_server
import kernel_checks
import other_builds
import pytest
import torch
from processes import Process

from nanotrain.ops.cpu import library

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """The slowest folders go first, so that both processes end together."""
    slow = ("train", "run", "released", "bench", "jobs", "ops", "model")
    items.sort(key=lambda item: (*slow, item.path.parent.name).index(item.path.parent.name))
    items.sort(key=lambda item: item.path.name != "test_attention_kernels.py")  # it compiles, and others would wait
    seen = collections.Counter()
    for item in items:
        if marker := item.get_closest_marker("one_in"):
            if seen[item.function] % marker.args[0]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


@pytest.fixture(scope="session", autouse=True)
def imports_frozen():
    """Else every full garbage collection walks through all of torch and transformers."""
    gc.freeze()
    yield
    gc.unfreeze()


_WITHOUT_UNIT = ["vectors"] if library.load(library.runnable()[0]).has_matrix_unit else []


@pytest.fixture(scope="session", params=[*library.runnable(), *_WITHOUT_UNIT, *other_builds.WANTED])
def kernel_library(request, tmp_path_factory):
    if request.param == "vectors":  # a second copy, as a processor with bf16 and no matrix unit runs it
        name = library.runnable()[0]
        path = shutil.copy(library._folder() / library.file_name(name), tmp_path_factory.mktemp("vectors"))
        handle = ctypes.CDLL(path)
        handle.nt_use_matrix_unit(0)
        copy = library.on_torch_threads(name, handle)
        copy.own_matmul = True
        yield copy
    elif request.param in library.runnable():
        yield library.load(request.param)
    else:
        own = tmp_path_factory.getbasetemp()
        of_all_workers = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own  # so that it is built once
        remote = other_builds.RemoteLibrary(request.param, of_all_workers)
        yield remote
        remote.process.communicate()
        assert remote.process.returncode == 0


@pytest.fixture
def instruction_set(kernel_library, monkeypatch):
    monkeypatch.setattr(library, "selected", lambda: kernel_library)
    torch.set_num_threads(2)
    return kernel_library


@pytest.fixture(params=[library.runnable()[0], "reference"])
def either_backend(request, monkeypatch):
    chosen = None if request.param == "reference" else library.load(request.param)
    monkeypatch.setattr(library, "selected", lambda: chosen)


@pytest.fixture
def reference_ops(monkeypatch):
    monkeypatch.setattr(library, "selected", lambda: None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def restored_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture
def plots(monkeypatch):
    monkeypatch.setattr("nanotrain.run.plot.draw", commands.DRAW)


@pytest.fixture
def pretraining(tmp_path):
    """Arguments for a tiny run, without --out."""
    text, shape = commands.write_text(tmp_path / "text.txt"), commands.write_shape(tmp_path / "shape.json")
    return ["--data", text, "--model", shape, "--seq-len", 32, "--batch-size", 4, "--steps", 6]


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    """A small pretrained model that has never seen a chat template's tokens. Tests must not change it."""
    folder = tmp_path_factory.mktemp("base")
    text, shape = (
        commands.write_text(folder / "text.txt", 2000),
        commands.write_shape(folder / "shape.json", hidden_size=64),
    )
    flags = ["--seq-len", 64, "--steps", 150, "--weight-decay", 0.1, "--dropout", 0, "--out", folder / "run"]
    with pytest.MonkeyPatch.context() as patch:  # many tests rest on these weights, so they follow no new default
        patch.setattr("nanotrain.data.corpus.windows._GOLDEN_RATIO", 0)
        commands.run("pretrain", "--data", text, "--model", shape, *flags)
    return folder / "run" / "final"


@pytest.fixture
def finetuning(tmp_path, base_model):
    examples = commands.write_examples(tmp_path / "examples.jsonl")
    return ["--model", base_model, "--data", examples, "--lora", "--batch-size", 4, "--steps", 6, "--lr", 0.002]


@pytest.fixture
def hub():
    with hub_server.serving() as server:
        yield server


@pytest.fixture
def online(tmp_path, hub):
    def run(status, command, *arguments, with_datasets=False):
        before = functools.partial(hub_server.use_hub, hub.url, tmp_path / "home", with_datasets)
        process = Process(tmp_path / "log", command, *arguments, before=before)
        assert process.wait() == status, process.printed
        return process.printed

    yield run
    for path in tmp_path.rglob("*"):
        assert not path.is_file() or hub_server.TOKEN.encode() not in path.read_bytes()


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def guards(monkeypatch, instruction_set):
    guards = kernel_checks.Guards()
    monkeypatch.setattr(library, "empty", guards.empty)
    yield guards
    assert guards.buffers, "no kernel ran"
    for buffer in guards.buffers:
        assert (buffer[: kernel_checks.GUARD] == 0xFF).all() and (buffer[-kernel_checks.GUARD :] == 0xFF).all()
