"""The estimate, against the bytes of the tensors that it stands for."""

from dataclasses import replace

import pytest
import torch
from commands import refused
from tiny import CPU, example, load_ours, packed, random_documents, random_model, summed_loss, trainer_for

from nanotrain.train.distributed import ProcessGroup
from nanotrain.train.machine import Machine
from nanotrain.train.memory import MemoryEstimate
from nanotrain.train.trainer import Trainer


def estimate_of(model):
    trained, frozen = model.count_parameters()
    return MemoryEstimate(model=model, trained=trained, frozen=frozen, machine=Machine(device=CPU))


def test_weights_gradients_and_moments_are_counted_and_shards_divide_them(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    trainer = trainer_for(load_ours(tmp_path)[0], 100)
    trainer.take([example(torch.arange(9))], 0)
    summed_loss(trainer.model, packed(random_documents())).backward()
    held = sum(parameter.nbytes + parameter.grad.nbytes for parameter in trainer.parameters.values())
    held += sum(moment.nbytes for named in trainer.optimizer.moments.values() for moment in named.values())
    whole = estimate_of(trainer.model)
    sharded = replace(whole, machine=Machine(device=CPU, processes=ProcessGroup(size=4), shards=True))
    assert whole.peak(100) - replace(whole, trained=0).peak(100) == held
    assert sharded.peak(100) - replace(sharded, trained=0).peak(100) == held / 4


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_quantised_base_saves_what_is_estimated(tmp_path, kind):
    random_model("llama", hidden_size=256, intermediate_size=512).bfloat16().save_pretrained(tmp_path)
    models = [load_ours(tmp_path, torch.bfloat16, precision)[0] for precision in ("auto", kind)]
    plain, quantised = (sum(tensor.nbytes for tensor in model.state_dict().values()) for model in models)
    estimate = estimate_of(models[0])
    saved = estimate.peak(100) - replace(estimate, base_precision=kind).peak(100)
    assert saved == pytest.approx(plain - quantised, rel=0.05)


@pytest.mark.parametrize(
    "variant", ["llama3", "qwen3", "gpt_neox", "phi", "gemma2", "gemma4", "olmo2", "gpt2", "lfm2", "qwen3_5"]
)
def test_a_block_keeps_what_it_says_for_the_backward_pass(tmp_path, variant):
    def kept(model, tokens):
        storages = {}

        def pack(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            model(packed(random_documents([tokens + 1])))
        return sum(storage.nbytes() for storage in storages.values())

    random_model(variant).save_pretrained(tmp_path)
    model = load_ours(tmp_path)[0]
    model.skips_unscored = False
    outside = 4 * model.config.hidden_size  # the last norm's input
    by_token = (kept(model, 128) - kept(model, 64)) / 64 - outside
    assert sum(block.saved_bytes(4) for block in model.blocks) == pytest.approx(by_token, rel=0.05)


@pytest.mark.parametrize(
    "pass_tokens,recompute,cure",
    [(96, False, "--pass-tokens 64 or --recompute,"), (512, True, "--pass-tokens 256,"), (64, True, "--seq-len")],
)
def test_a_full_gpu_is_an_error_that_names_the_cure(
    tmp_path, pretraining, monkeypatch, capsys, pass_tokens, recompute, cure
):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Trainer, "forward_backward", full)
    flags = ["--seq-len", 64, "--pass-tokens", pass_tokens, *["--recompute"] * recompute, "--out", tmp_path / "out"]
    assert cure in refused(capsys, "pretrain", *pretraining, *flags)
