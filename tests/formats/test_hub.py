"""Models and data sets through the real Hub clients, against a loopback server."""

import io
import json

import hub_server
import pyarrow
import pytest
from commands import run, sentences, summary, write_shape
from pyarrow import parquet
from reading import lines, table

from nanotrain.data.corpus.token_file import TokenFile

WEB, WIKIPEDIA = "HuggingFaceFW/fineweb-edu", "wikimedia/wikipedia"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def data_set(**configs):
    """Each config has two Parquet shards, of documents that hold `size` sentences."""
    card = {"configs": [{"config_name": name, "data_files": f"{name}/*.parquet"} for name in configs]}
    files = {"README.md": f"---\n{json.dumps(card)}\n---\n".encode()}
    for name, (documents, size) in configs.items():
        for shard in range(2):
            texts = [" ".join(sentences(size, f"{name}/{shard}/{n}")) for n in range(documents // 2)]
            parquet.write_table(pyarrow.table({"id": range(len(texts)), "text": texts}), file := io.BytesIO())
            files[f"{name}/{shard}.parquet"] = file.getvalue()
    return files


@pytest.mark.slow
def test_the_qwen2_recipe_streams_its_sources_and_the_mix_holds_by_tokens(tmp_path, hub, online):
    hub.repositories[WEB] = data_set(**{"CC-MAIN-2024-18": (4000, 40), "CC-MAIN-2023-50": (200, 3)})
    hub.repositories[WIKIPEDIA] = data_set(**{"20231101.en": (100, 300)})
    shape, out = write_shape(tmp_path / "shape.json", num_hidden_layers=1), tmp_path / "out"
    flags = ["--recipe", "qwen2-19m", "--model", shape, "--seq-len", 128, "--batch-size", 64, "--tokens", "1M"]
    online(0, "pretrain", *flags, "--out", out, with_datasets=True)
    mix = summary(out)["mix"]
    assert summary(out)["tokens"] >= 1e6 and mix[2]["epochs"] > 2
    assert [part["share"] for part in mix] == pytest.approx([0.85, 0.10, 0.05], rel=0.01)
    assert summary(out)["sources"][0]["documents"] < 4000  # the stream stopped at its budget


def test_the_dolly_recipe_downloads_its_model_and_its_rows(tmp_path, hub, online, base_model):
    pairs = zip(sentences(100, 1), sentences(100, 2), strict=True)
    rows = [json.dumps({"instruction": q, "context": "", "response": a, "category": "qa"}) for q, a in pairs]
    hub.repositories["databricks/databricks-dolly-15k"] = {"databricks-dolly-15k.jsonl": "\n".join(rows).encode()}
    hub.repositories["some/model"] = files_of(base_model) | {"pytorch_model.bin": b"no", "modeling.py": b"no"}
    flags = ["--recipe", "pythia-dolly", "--model", "some/model", "--lora-targets", "q_proj", "--seq-len", 128]
    online(0, "finetune", *flags, "--steps", 2, "--out", tmp_path / "out", with_datasets=True)
    assert (summary(tmp_path / "out")["train_rows"], summary(tmp_path / "out")["eval_rows"]) == (98, 2)
    assert hub.authorizations == {f"Bearer {hub_server.TOKEN}"}
    assert not [path for path in (tmp_path / "home").rglob("*") if path.name in ("pytorch_model.bin", "modeling.py")]


@pytest.mark.parametrize("name, write", [("train.csv", table), ("data/train.jsonl", lines)])
def test_a_data_set_of_csv_or_json_is_read_as_the_local_file_is(tmp_path, saved, hub, online, base_model, name, write):
    texts = ["007", "1.50", "NA"] if write is table else ["2026-03-01", "2026-03-02"]  # not numbers, and not times
    rows = [{"text": text} for text in texts]
    hub.repositories["some/text"] = {
        name: write(rows).encode(),
        name.replace("train", "test"): write(rows[:1]).encode(),
    }
    flags = ["prepare", "--tokenizer", base_model, "--data"]
    online(0, *flags, "some/text", "--out", tmp_path / "hub", with_datasets=True)
    run(*flags, saved(name, write(rows)), "--out", tmp_path / "local")
    files = [TokenFile(next((tmp_path / folder).glob("*.tokens"))) for folder in ("hub", "local")]
    assert files[0].read(0, files[0].count, 300).tolist() == files[1].read(0, files[1].count, 300).tolist()


@pytest.mark.slow
def test_preparation_goes_on_after_a_dropped_connection(tmp_path, hub, online, base_model):
    hub.repositories["some/text"] = data_set(default=(5000, 50))
    flags = ["prepare", "--data", "some/text", "--tokenizer", base_model, "--out"]
    online(0, *flags, tmp_path / "whole", with_datasets=True)
    hub.dropped.add("default/1.parquet")
    assert "broke off after 2," in online(2, *flags, tmp_path / "out", with_datasets=True)
    assert not list((tmp_path / "out").glob("*.tokens"))
    hub.dropped.clear()
    assert "going on after" in online(0, *flags, tmp_path / "out", with_datasets=True)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")


@pytest.mark.parametrize("name,message", [("no/such", "no Hub data set"), (f"{WIKIPEDIA}:nope", "20231101.en")])
def test_a_data_set_or_config_that_is_not_there(tmp_path, hub, online, name, message):
    hub.repositories[WIKIPEDIA] = data_set(**{"20231101.en": (2, 1)})
    assert message in online(2, "prepare", "--data", name, "--out", tmp_path / "out", with_datasets=True)


@pytest.mark.parametrize(
    "flags,message",
    [
        ("some/gated", "huggingface.co/some/gated"),
        ("no/such", "not found"),
        ("some/pickled --revision v2", "--revision"),
        ("some/pickled", "pytorch_model.bin"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(hub, online, base_model, flags, message):
    files = files_of(base_model)
    hub.repositories["some/gated"] = files.copy()
    hub.repositories["some/pickled"] = files | {"pytorch_model.bin": files.pop("model.safetensors")}
    hub.repositories["some/pickled"].pop("model.safetensors", None)
    hub.gated.add("some/gated")
    assert message in online(2, "generate", "--prompt", "a", "--model", *flags.split())


def test_without_the_hub_a_cached_model_loads_and_another_says_why(hub, online, base_model):
    hub.repositories["some/model"] = files_of(base_model)
    answer = online(0, "generate", "--prompt", "a", "--model", "some/model")
    hub.shutdown()
    hub.server_close()
    assert online(0, "generate", "--prompt", "a", "--model", "some/model").endswith(answer)
    assert "HF_HUB_OFFLINE" in online(2, "generate", "--prompt", "a", "--model", "some/other")


@pytest.mark.parametrize("request_,status", [("/tokenizer_config", 403), ("/resolve/", 403), ("GET /some", 402)])
def test_a_refused_download_gives_the_servers_reason(hub, online, base_model, request_, status):
    hub.repositories["some/model"] = files_of(base_model)
    hub.objections[request_] = status, "The download quota of this month is used up"
    message = online(2, "generate", "--prompt", "a", "--model", "some/model").partition("error: ")[2]
    assert f"HTTP {status}" in message and "The download quota" in message and "HF_TOKEN" not in message
