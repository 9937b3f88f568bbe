"""The manual's commands run, on tiny models and for a few steps, and its links lead somewhere."""

import contextlib
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
from commands import run
from serving import serving
from shared_data import ROOT, real_model

import nanotrain
from nanotrain.config.settings import Finetune

ADDRESS = "http://127.0.0.1:8000/v1"
MANUAL = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
PAGES = [
    "README.md",
    *(f"docs/tutorials/{name}.md" for name in ("classifier", "extraction", "distilling", "chat", "own-text")),
]
# In this order, because some use the runs of others.
REFERENCE = ["fine-tuning", "classifying", "data", "runs", "using", "answers", "serving", "distilling", "preferences"]
REFERENCE = [f"docs/{name}.md" for name in [*REFERENCE, "pretraining", "gpus", "exporting", "python"]]


def blocks_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def lines_in(page):
    return [shlex.split(line, comments=True) for block in blocks_in(page, "sh") for line in block.splitlines()]


def commands_in(page):
    return [words[1:] for words in lines_in(page) if words[:1] == ["nanotrain"] and words[1] != "serve"]


def made_tiny(command, flags, base_model):
    """argparse takes the last of a flag that is given twice."""
    if command == "finetune" and "--model runs/" not in " ".join(flags) and "--extend" not in flags:
        flags = [*flags, "--model", base_model]
    if "--size" in flags:
        flags = [*flags, "--size", "auto"]
    if "runs/tokens" in flags and command == "pretrain":
        flags = [*flags, "--batch-size", 1]
    return [*flags, "--minutes", 0.005] if "--minutes" in flags else flags


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    for folder in ("docs", "examples", "data"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES[1:])
def test_with_a_tiny_model(tmp_path, base_model, page):
    for command, *flags in commands_in(page):
        run(command, *made_tiny(command, flags, base_model))
    assert list(tmp_path.glob("runs/*/final/*.safetensors"))


def test_the_reference_pages(tmp_path, base_model, hub, online, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    address, names = ADDRESS, {}
    with contextlib.ExitStack() as stack:
        for page in REFERENCE:
            for program, *words in (words for words in lines_in(page) if words[0] != "pip"):
                command, *flags = words[3:] if program == "torchrun" else words
                flags = made_tiny(command, [flag.replace(ADDRESS, address) for flag in flags], base_model)
                flags += ["--steps", 2] * (command == "finetune" and not {"--steps", "--classify"} & set(flags))
                if program == "torchrun":
                    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", *words[:4]]
                    subprocess.run([*launcher, *map(str, flags), "--threads", "1"], check=True)
                elif command == "serve":
                    address = stack.enter_context(serving(tmp_path / "log", "--model", tmp_path / flags[1]))
                elif "--push" in flags:
                    online(0, command, *flags)
                else:
                    run(command, *flags)
            capsys.readouterr()
            for code in blocks_in(page, "python") + blocks_in(PAGES[1], "python") * ("serving" in page):
                code = code.replace("finetune(rows,", f"finetune(rows, model='{Finetune.model}',")
                exec(code.replace(ADDRESS, address).replace(Finetune.model, base_model.as_posix()), names)
            if "serving" in page:
                assert re.fullmatch(r"\w+ 0\.\d+\n((\w+|ask a person)\n){2}", capsys.readouterr().out)
    assert "you/name" in hub.repositories and (tmp_path / "runs/own-loop/adapter_model.safetensors").is_file()


def test_no_command_is_left_out_and_the_manual_is_short():
    """.ci/run itself installs and tests."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for page in MANUAL:
        text, programs = page.read_text(encoding="utf-8"), {words[0] for words in lines_in(page)} - {"pip"}
        assert programs <= {"nanotrain", "torchrun"}, page
        assert page.relative_to(ROOT).as_posix() in PAGES + REFERENCE or not (programs or blocks_in(page, "python"))
        assert set(re.findall(r'install "\.\[(\w+)', text)) <= extras.keys()
        assert all((ROOT / script).is_file() for script in re.findall(r"\b(?:bench|kernels|examples)/\w+\.py", text))
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) <= 15_000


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
    for page in [*MANUAL, ROOT / "CHANGELOG.md", *ROOT.glob("internals/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page.name, path, anchor)
