"""What a model folder says about its use is obeyed, and reaches the folders that are made from it."""

import json
import shutil

import transformers
from commands import run, write_text
from tiny import load_theirs


def test_generation_configs_end_tokens_stop_as_in_transformers_and_are_exported(tmp_path, base_model, capsys):
    folder, tokenizer = (
        shutil.copytree(base_model, tmp_path / "base"),
        transformers.AutoTokenizer.from_pretrained(base_model),
    )
    inputs = tokenizer("The cat", return_tensors="pt")
    whole = load_theirs(folder).generate(**inputs, max_new_tokens=20)[0].tolist()
    ends = [tokenizer.eos_token_id, whole[inputs.input_ids.shape[1] + 1]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    cut = load_theirs(folder).generate(**inputs, max_new_tokens=20)[0].tolist()
    capsys.readouterr()
    run("generate", "--model", folder, "--prompt", "The cat", "--max-new-tokens", 20, "--precision", "fp32")
    assert len(cut) < len(whole) and "The cat" + capsys.readouterr().out == tokenizer.decode(cut[:-1]) + "\n"
    run("export", "--model", folder, "--out", tmp_path / "exported")
    assert load_theirs(tmp_path / "exported").generation_config.eos_token_id == ends


def test_a_model_keeps_its_template_through_training_on_text(tmp_path, finetuning):
    run("finetune", *finetuning[:4], "--steps", 1, "--out", tmp_path / "tuned")
    flags = ["--data", write_text(tmp_path / "a.txt"), "--seq-len", 48, "--steps", 1]
    run("pretrain", "--model", tmp_path / "tuned", *flags, "--out", tmp_path / "out")
    notes = json.loads((tmp_path / "out/final/nanotrain.json").read_text())
    assert (notes["template"], notes["seq_len"]) == ("instruction", 48)
