"""The commands of the README and the tutorials run as they are written, and the manual's links lead somewhere."""

import re
import runpy
import shlex
import shutil

import pytest
from commands import run, write_shape
from serving import serving
from shared_data import ROOT, real_model

import nanotrain
from nanotrain.config.settings import Finetune

PAGES = [
    "README.md",
    *(f"docs/tutorials/{name}.md" for name in ("classifier", "extraction", "distilling", "chat", "own-text")),
]


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["nanotrain"] and words[1] != "serve"]


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    for folder in ("docs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES[1:])
def test_with_a_tiny_model(tmp_path, base_model, page):
    for command, *flags in commands_in(page):
        if command == "finetune" and "--model runs/" not in " ".join(flags):
            flags += ["--model", base_model]
        if "--size" in flags:
            del flags[flags.index("--size") : flags.index("--size") + 2]
            flags += ["--model", write_shape(tmp_path / "shape.json"), "--seq-len", 32]
        run(command, *flags)
    assert list(tmp_path.glob("runs/*/final/*.safetensors"))


def test_the_calls_to_the_server(tmp_path, base_model, capsys):
    run("finetune", *commands_in("README.md")[0][1:], "--model", base_model)
    with serving(tmp_path / "log", "--model", tmp_path / "runs/tickets") as address:
        for page in ("docs/serving.md", "docs/tutorials/classifier.md"):
            (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
            exec(code.replace("http://127.0.0.1:8000/v1", address), {})
    assert re.fullmatch(r"\w+ 0\.\d+\n((\w+|ask a person)\n){2}", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["custom_loss.py", "custom_loop.py"])
def test_an_example_is_short_and_runs(tmp_path, base_model, monkeypatch, name):
    assert len((ROOT / "examples" / name).read_text().splitlines()) < 30
    monkeypatch.setattr("sys.argv", [name, str(base_model)])
    runpy.run_path(f"examples/{name}", run_name="__main__")
    assert list(tmp_path.glob("runs/**/adapter_model.safetensors"))


def test_the_readme_with_an_empty_cache_and_a_mirror_that_lists_nothing(tmp_path, base_model, hub, online):
    hub.repositories[Finetune.model] = {path.name: path.read_bytes() for path in base_model.iterdir()}
    hub.is_mirror = True
    printed = [online(0, *words) for words in commands_in("README.md")]
    assert (tmp_path / "runs/tickets/tickets-q4_1.gguf").is_file()
    assert not [line for line in "".join(printed).splitlines() if line.startswith("warning")]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES[1:])
def test_with_the_real_models(tmp_path, page):
    real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    for words in commands_in(page):
        run(*words)
    assert list(tmp_path.glob("runs/*/final/*.safetensors"))
    if "classifier" in page:
        assert nanotrain.evaluate("runs/tickets", "examples/tickets_test.csv", answers=True)["accuracy"] >= 0.8


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page.name, path, anchor)
