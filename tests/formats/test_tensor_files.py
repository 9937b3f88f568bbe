"""Our safetensors writer against the library's, and some rows of a tensor against all of it."""

import hashlib
import itertools

import pytest
import torch
from safetensors.torch import save_file
from tiny import load_ours, random_model

from nanotrain.formats.hf import model_folder, tensor_files
from nanotrain.formats.hf.tensor_files import TensorSlice


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_a_file_has_the_bytes_that_the_library_writes(tmp_path, dtype):
    tensors = {
        "a": torch.randn(7).bfloat16(),
        "fused": torch.randn(12, 5, requires_grad=True),
        "t": torch.randn(3, 2).T,
    }
    layout = {
        "odd": TensorSlice("a"),
        "second": TensorSlice("fused", slice(5, 12)),
        "by_head": TensorSlice("fused", heads=2),
        "transposed": TensorSlice("t"),
    }
    stored = {name: place.get(tensors).to(dtype).contiguous().clone() for name, place in layout.items()}
    save_file(stored, tmp_path / "theirs", metadata={"format": "pt"})
    digest, expected = hashlib.sha256(), (tmp_path / "theirs").read_bytes()
    tensor_files.write(tmp_path / "ours", tensors, layout, dtype, digest)
    assert (tmp_path / "ours").read_bytes() == expected and digest.digest() == hashlib.sha256(expected).digest()


@pytest.mark.parametrize("variant", ["qwen2", "gpt_neox"])
def test_rows_that_cut_through_projections_and_heads_are_those_of_the_whole(tmp_path, variant):
    random_model(variant).save_pretrained(tmp_path, max_shard_size="200KB")
    model, spec = load_ours(tmp_path)
    whole = dict(model.named_parameters())
    for first, last in itertools.pairwise([0, 0, 1, 29, 95, 97, 190, 400]):
        rows = {name: range(len(tensor))[first:last] for name, tensor in whole.items()}
        expected = {name: tensor[first:last] for name, tensor in whole.items()}
        torch.testing.assert_close(dict(model_folder.read_rows(tmp_path, spec, rows)), expected, atol=0, rtol=0)
