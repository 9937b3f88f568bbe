"""The flags as keywords, for type checkers and editors. `python tests/test_keywords.py` writes this file."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

class PretrainKeywords(TypedDict, total=False):
    encoding: str | None
    text_column: str | None
    recipe: str | PathLike[str] | None
    out: str | PathLike[str] | None
    size: Literal["auto", "5m", "20m", "60m", "125m", "350m"] | None
    model: str | PathLike[str] | None
    tokenizer: str | PathLike[str] | None
    vocab_size: int | None
    parse_special_tokens: bool | None
    data_tokens: int | float | str | None
    revision: str | None
    device: str | None
    threads: int | None
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] | None
    push: str | None
    public: bool | None
    dry_run: bool | None
    overwrite: bool | None
    eval_fraction: float | None
    allow_new_data: bool | None
    steps: int | None
    epochs: float | None
    tokens: int | float | str | None
    minutes: float | None
    extend: bool | None
    batch_size: int | None
    grad_accum: int | None
    seq_len: int | None
    optimizer: Literal["adamw", "muon"] | None
    lr: float | None
    embedding_lr: float | None
    schedule: Literal["cosine", "linear", "constant", "wsd"] | None
    warmup: float | None
    betas: Sequence[float] | None
    weight_decay: float | None
    clip: float | None
    seed: int | None
    fp8_backend: Literal["torch", "te"] | None
    fp8_scaling: Literal["current", "delayed"] | None
    state_precision: Literal["fp32", "bf16"] | None
    recompute: bool | None
    pass_tokens: int | None
    compile: bool | None
    cuda_graphs: bool | None
    self_check: bool | None
    shard: bool | None
    eval_every: int | None
    save_every: int | None
    save_minutes: float | None
    keep: int | None
    stop_after_minutes: float | None
    log_every: int | None
    sample_prompt: str | None
    track: Literal["tensorboard", "wandb"] | Sequence[Literal["tensorboard", "wandb"]] | None
    dropout: float | None
    sampled_softmax: bool | None

class TrainerKeywords(TypedDict, total=False):
    text_column: str | None
    recipe: str | PathLike[str] | None
    revision: str | None
    device: str | None
    threads: int | None
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] | None
    seq_len: int | None
    optimizer: Literal["adamw", "muon"] | None
    lr: float | None
    embedding_lr: float | None
    betas: Sequence[float] | None
    weight_decay: float | None
    clip: float | None
    seed: int | None
    fp8_backend: Literal["torch", "te"] | None
    fp8_scaling: Literal["current", "delayed"] | None
    state_precision: Literal["fp32", "bf16"] | None
    recompute: bool | None
    pass_tokens: int | None
    self_check: bool | None
    shard: bool | None
    template: str | PathLike[str] | None
    system: str | None
    prompt_format: str | None
    prompt_column: str | None
    system_column: str | None
    ignore_columns: str | Sequence[str] | None
    parse_special_tokens: bool | None
    response_column: str | None
    reasoning_column: str | None
    objective: Literal["auto", "sft", "classify", "dpo", "kto", "grpo", "custom"] | None
    loss: str | Callable[..., Any] | None
    dpo_beta: float | None
    kto_beta: float | None
    kto_bad_weight: float | None
    reward: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    group_size: int | None
    max_new_tokens: int | None
    temperature: float | None
    kl_weight: float | None
    allow_cuts: bool | None
    share_starts: bool | None
    lora: bool | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    lora_targets: str | Sequence[str] | None
    rslora: bool | None
    base_precision: Literal["auto", "float", "int8", "int4"] | None

class FinetuneKeywords(TypedDict, total=False):
    encoding: str | None
    text_column: str | None
    recipe: str | PathLike[str] | None
    out: str | PathLike[str] | None
    revision: str | None
    device: str | None
    threads: int | None
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] | None
    push: str | None
    public: bool | None
    dry_run: bool | None
    overwrite: bool | None
    eval_fraction: float | None
    allow_new_data: bool | None
    steps: int | None
    epochs: float | None
    tokens: int | float | str | None
    minutes: float | None
    extend: bool | None
    batch_size: int | None
    grad_accum: int | None
    seq_len: int | None
    optimizer: Literal["adamw", "muon"] | None
    lr: float | None
    embedding_lr: float | None
    schedule: Literal["cosine", "linear", "constant", "wsd"] | None
    warmup: float | None
    betas: Sequence[float] | None
    weight_decay: float | None
    clip: float | None
    seed: int | None
    fp8_backend: Literal["torch", "te"] | None
    fp8_scaling: Literal["current", "delayed"] | None
    state_precision: Literal["fp32", "bf16"] | None
    recompute: bool | None
    pass_tokens: int | None
    compile: bool | None
    cuda_graphs: bool | None
    self_check: bool | None
    shard: bool | None
    eval_every: int | None
    save_every: int | None
    save_minutes: float | None
    keep: int | None
    stop_after_minutes: float | None
    log_every: int | None
    sample_prompt: str | None
    track: Literal["tensorboard", "wandb"] | Sequence[Literal["tensorboard", "wandb"]] | None
    template: str | PathLike[str] | None
    system: str | None
    prompt_format: str | None
    prompt_column: str | None
    system_column: str | None
    ignore_columns: str | Sequence[str] | None
    parse_special_tokens: bool | None
    response_column: str | None
    reasoning_column: str | None
    model: str | PathLike[str] | None
    classify: bool | None
    teacher: str | PathLike[str] | None
    classify_layers: int | None
    objective: Literal["auto", "sft", "classify", "dpo", "kto", "grpo", "custom"] | None
    loss: str | Callable[..., Any] | None
    dpo_beta: float | None
    kto_beta: float | None
    kto_bad_weight: float | None
    reward: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    group_size: int | None
    max_new_tokens: int | None
    temperature: float | None
    kl_weight: float | None
    allow_cuts: bool | None
    old_rows: int | None
    share_starts: bool | None
    lora: bool | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    lora_targets: str | Sequence[str] | None
    rslora: bool | None
    base_precision: Literal["auto", "float", "int8", "int4"] | None

class SamplingKeywords(TypedDict, total=False):
    system: str | None
    prompt_format: str | None
    prompt_column: str | None
    system_column: str | None
    ignore_columns: str | Sequence[str] | None
    choices: str | PathLike[str] | Sequence[str] | None
    schema: str | PathLike[str] | dict[str, Any] | type | None
    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None

class LoadKeywords(TypedDict, total=False):
    revision: str | None
    device: str | None
    threads: int | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    template: str | PathLike[str] | None
    system: str | None
    prompt_format: str | None
    prompt_column: str | None
    system_column: str | None
    ignore_columns: str | Sequence[str] | None
    parse_special_tokens: bool | None
    choices: str | PathLike[str] | Sequence[str] | None
    schema: str | PathLike[str] | dict[str, Any] | type | None
    base_precision: Literal["auto", "float", "int8", "int4"] | None
    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None

class EvaluateKeywords(TypedDict, total=False):
    encoding: str | None
    text_column: str | None
    revision: str | None
    device: str | None
    threads: int | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    template: str | PathLike[str] | None
    system: str | None
    prompt_format: str | None
    prompt_column: str | None
    system_column: str | None
    ignore_columns: str | Sequence[str] | None
    parse_special_tokens: bool | None
    response_column: str | None
    reasoning_column: str | None
    seq_len: int | None
    base_precision: Literal["auto", "float", "int8", "int4"] | None
    answers: bool | None
    choices: str | PathLike[str] | Sequence[str] | None
    schema: str | PathLike[str] | dict[str, Any] | type | None
    out: str | PathLike[str] | None
    overwrite: bool | None
    max_new_tokens: int | None

class ExportKeywords(TypedDict, total=False):
    push: str | None
    public: bool | None
    revision: str | None
    out: str | PathLike[str] | None
    merge: bool | None
    gguf: bool | None
    dtype: Literal["fp32", "bf16", "fp16", "f16", "q8_0", "q4_1"] | None
    encoding: str | None
    text_column: str | None
    prompt_column: str | None
    response_column: str | None
