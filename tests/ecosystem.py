"""For .ci/release: writes model folders, and checks them in whichever transformers is installed, and in lm-eval."""

import json
import math
import sys
from pathlib import Path

import torch

TEXT = "It's 12345 o'clock,  café café!\n\n\t x_y(中文) The cat sat."


def write(root):
    import tiny
    from commands import run, write_examples, write_text

    from nanotrain.formats.hf.model_folder import Storage
    from nanotrain.formats.hf.pretrained import Pretrained
    from nanotrain.ops.batch import Batch

    root.mkdir()
    text, examples = write_text(root / "text.txt"), write_examples(root / "examples.jsonl")
    for variant in tiny.VARIANTS:
        tiny.random_model(variant).config.to_json_file(shape := root / f"{variant}.json")
        flags = ["--seq-len", 64, "--steps", 8, "--optimizer", "muon"]
        run("pretrain", "--data", text, "--model", shape, *flags, "--out", root / variant)
    run("finetune", "--lora", "--model", root / "qwen2", "--data", examples, "--steps", 2, "--out", root / "adapter")
    run("export", "--model", root / "adapter", "--merge", "--out", root / "merged/final")
    for name in [*tiny.VARIANTS, "merged"]:
        start = Pretrained(str(root / name / "final"))
        ids = start.tokenizer.encode([TEXT], [True])[0]
        logits = start.load(torch.device("cpu"), Storage()).logits(Batch.unscored(ids))
        (root / name / "expected.json").write_text(json.dumps([ids, logits.tolist()]))


def check(root):
    import transformers

    for path in sorted(root.glob("*/expected.json")):
        (ids, logits), folder = json.loads(path.read_text()), path.with_name("final")
        model_type = json.loads((folder / "config.json").read_text())["model_type"]
        if model_type not in transformers.CONFIG_MAPPING:
            print(f"{path.parent.name}: transformers {transformers.__version__} lacks {model_type}")
            continue
        options = {"attn_implementation": "eager"} if model_type == "gemma2" else {}  # SDPA has no cap
        assert transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids == ids, folder
        found = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)(torch.tensor([ids])).logits[0]
        torch.testing.assert_close(found, torch.tensor(logits), atol=1e-4, rtol=0)
        print(f"{path.parent.name}: the same ids and logits in transformers {transformers.__version__}")


def harness(root):
    import lm_eval
    from commands import sentences, write_rows
    from tiny import packed, summed_loss

    from nanotrain.formats.hf.model_folder import Storage
    from nanotrain.formats.hf.pretrained import Pretrained

    texts, folder = sentences(20, seed=9), root / "llama/final"
    rows = write_rows(root / "task.jsonl", [{"text": text} for text in texts])
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows)}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    found = lm_eval.simple_evaluate("hf", f"pretrained={folder}", [task], device="cpu")["results"]["local"]
    start = Pretrained(str(folder))
    tokens = [torch.tensor([start.tokenizer.end, *ids]) for ids in start.tokenizer.encode(texts, [True] * 20)]
    nats = summed_loss(start.load(torch.device("cpu"), Storage()), packed(tokens)).item()
    ours = nats / math.log(2) / sum(map(len, texts))
    print(f"bits a byte: {found['bits_per_byte,none']:.5f} by lm-eval, and {ours:.5f} by nanotrain")
    assert math.isclose(found["bits_per_byte,none"], ours, rel_tol=1e-4)


if __name__ == "__main__":
    {"write": write, "check": check, "harness": harness}[sys.argv[1]](Path(sys.argv[2]))
