"""The lines in a model card, run as they stand, give the answer that was learned and stop."""

import contextlib
import re

import peft
import pytest
from commands import run, summary, write_rows
from huggingface_hub import ModelCard
from stock_templates import STOCK
from tiny import load_theirs

from nanotrain.formats.hf import card

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about resized tables


def printed_by_card(folder, capsys):
    (lines,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    capsys.readouterr()
    names = {}
    with contextlib.chdir(folder):
        exec(lines, names)
    assert names["output"].shape[1] < names["inputs"]["input_ids"].shape[1] + 20
    return capsys.readouterr().out


@pytest.mark.parametrize("template,size", [(STOCK / "smollm2.jinja", None), ("none", 320)], ids=["new end", "resized"])
def test_an_adapter_and_its_merge_stop(tmp_path, base_model, capsys, template, size):
    start, out = base_model, tmp_path / "out"
    if size:
        start, model = tmp_path / "resized", load_theirs(base_model)
        model.resize_token_embeddings(size)
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(start)
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "Hello", "completion": " dog"}])
    flags = ["--lora", "--template", template, "--lora-dropout", 0, "--batch-size", 1, "--steps", 60, "--lr", 5e-3]
    run("finetune", "--model", start, "--data", data, *flags, "--out", out)
    run("export", "--model", out, "--merge")
    for folder in (out / "final", out / "merged"):
        assert printed_by_card(folder, capsys) == " dog\n"
        assert str(tmp_path) not in (folder / "README.md").read_text()


def test_a_data_set_is_named_without_its_options(tmp_path, finetuning):
    run("finetune", *finetuning, "--out", tmp_path)
    names = ["me/set:en#prompt=q,response=a/b@2", "me/other#text=body", "/home/me/notes#1.txt"]
    card.write(tmp_path, summary(tmp_path) | {"sources": [{"name": name, "tokens": 1} for name in names]}, None)
    written = ModelCard.load(tmp_path / "README.md")
    assert written.data.datasets == ["me/set", "me/other"]
    assert re.findall("- `(.*)`: 1 tokens", written.text) == ["me/set:en", "me/other", "notes#1.txt"]
