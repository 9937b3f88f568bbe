"""The training step as people write it with transformers and peft, or with litgpt."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.own_step import Step
from bench.shapes import LORA, LR, Shape
from nanotrain.model.mixers.attention import AttentionConfig
from nanotrain.ops.hardware import DTYPES

Loss = Callable[[Tensor], Tensor]  # of (windows, length) token ids


def _transformers(shape: Shape, dtype: torch.dtype, compiled: bool) -> tuple[nn.Module, Loss]:
    import peft
    import transformers

    config = transformers.AutoConfig.for_model(**shape.spec.json | {"use_cache": False})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if shape.lora_targets:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=list(shape.lora_targets), **LORA))
    forward = torch.compile(model) if compiled else model
    return model, lambda ids: forward(input_ids=ids, labels=ids).loss


def _litgpt(shape: Shape, dtype: torch.dtype) -> tuple[nn.Module, Loss]:
    """As litgpt's own scripts: compiled for pretraining, and with a chunked head for LoRA."""
    import litgpt
    from litgpt import lora
    from litgpt.utils import chunked_cross_entropy

    ours, layer = shape.spec.config, shape.spec.config.layers[0]
    attention = layer.mixer
    assert isinstance(attention, AttentionConfig)
    config = litgpt.Config(
        block_size=shape.length,
        padded_vocab_size=ours.vocab_size,
        n_layer=len(ours.layers),
        n_embd=ours.hidden_size,
        n_head=attention.heads.query,
        n_query_groups=attention.heads.kv,
        head_size=attention.heads.size,
        intermediate_size=layer.mlp_size,
        norm_class_name="LayerNorm" if layer.norm.layer_norm else "RMSNorm",
        mlp_class_name="LLaMAMLP" if layer.activation == "swiglu" else "GptNeoxMLP",
        parallel_residual=layer.parallel_residual,
        rotary_percentage=attention.rotary.size / attention.heads.size,
        attn_bias=attention.qkv_bias,
        bias=layer.mlp_bias,
    )
    if shape.lora_targets:
        targets = dict.fromkeys(("lora_query", "lora_key", "lora_value", "lora_projection"), True)
        sizes = {"lora_r": LORA["r"], "lora_alpha": LORA["lora_alpha"], "lora_dropout": LORA["lora_dropout"]}
        with_mlp = "up_proj" in shape.lora_targets
        model = lora.GPT(lora.Config(**dataclasses.asdict(config), **targets, **sizes, lora_mlp=with_mlp))
        lora.mark_only_lora_as_trainable(model)
    else:
        model = litgpt.GPT(config)
        model.apply(model._init_weights)
        if ours.tied:
            model.transformer.wte.weight = model.lm_head.weight
    forward = model if shape.lora_targets else torch.compile(model)
    chunk = 128 if shape.lora_targets else 0
    return model.to(dtype), lambda ids: chunked_cross_entropy(forward(ids, lm_head_chunk_size=chunk), ids.roll(-1, 1))


def step_of(shape: Shape, precision: str, device: torch.device, name: str, autocast: bool) -> Step:
    """With `autocast` the weights are fp32; without, they have the precision's dtype."""
    dtype = DTYPES[precision]
    stored = torch.float32 if autocast else dtype
    with device:
        model, loss_of = (
            _litgpt(shape, stored) if name == "litgpt" else _transformers(shape, stored, name == "compiled")
        )
    model.to(device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, fused=True)

    def step() -> float:
        ids = torch.randint(shape.spec.config.vocab_size, (shape.windows, shape.length), device=device)
        with torch.autocast(device.type, dtype, enabled=autocast):
            loss = loss_of(ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
