"""The flags as keywords of the Python functions, for type checkers and editors. config/settings.py describes each."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

Name: TypeAlias = str | os.PathLike[str]
_Count: TypeAlias = int | float | str  # 334_000_000, 3.34e8 or "334M"
_BasePrecision: TypeAlias = Literal["auto", "int8", "int4"]
_Tracker: TypeAlias = Literal["tensorboard", "wandb"]
_Reward: TypeAlias = str | Callable[..., Any]


class _Computing(TypedDict, total=False):
    revision: str | None
    device: str | None
    threads: int | None
    parse_special_tokens: bool | None


class _Reading(TypedDict, total=False):
    encoding: str | None
    text_column: str | None


class _Publishing(TypedDict, total=False):
    push: str | None
    public: bool | None


class _Training(_Computing, _Reading, _Publishing, total=False):
    model: Name | None
    recipe: Name | None
    out: Name | None
    dry_run: bool | None
    overwrite: bool | None
    eval_fraction: float | None
    allow_new_data: bool | None
    steps: int | None
    epochs: float | None
    tokens: _Count | None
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
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] | None
    fp8_backend: Literal["torch", "te"] | None
    fp8_scaling: Literal["current", "delayed"] | None
    state_precision: Literal["fp32", "bf16"] | None
    recompute: bool | None
    pass_tokens: int | None
    compile: bool | None
    shard: bool | None
    eval_every: int | None
    save_every: int | None
    save_minutes: float | None
    keep: int | None
    stop_after_minutes: float | None
    log_every: int | None
    sample_prompt: str | None
    track: _Tracker | Sequence[_Tracker] | None


class PretrainKeywords(_Training, total=False):
    size: Literal["5m", "20m", "60m", "125m", "350m"] | None
    tokenizer: Name | None
    vocab_size: int | None
    data_tokens: _Count | None


class _Prompting(TypedDict, total=False):
    system: str | None
    prompt_format: str | None
    prompt_column: str | None
    system_column: str | None
    ignore_columns: str | Sequence[str] | None


class FinetuneKeywords(_Training, _Prompting, total=False):
    template: Name | None
    response_column: str | None
    reasoning_column: str | None
    objective: Literal["auto", "sft", "dpo", "grpo"] | None
    dpo_beta: float | None
    reward: _Reward | Sequence[_Reward] | None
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
    lora_targets: Sequence[str] | None
    rslora: bool | None
    base_precision: _BasePrecision | None


class _Answering(_Prompting, total=False):
    choices: Name | Sequence[str] | None
    max_new_tokens: int | None


class _Loading(_Computing, total=False):
    template: Name | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    base_precision: _BasePrecision | None


class SamplingKeywords(_Answering, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None


class LoadKeywords(SamplingKeywords, _Loading, total=False):
    pass


class EvaluateKeywords(_Answering, _Loading, _Reading, total=False):
    response_column: str | None
    reasoning_column: str | None
    seq_len: int | None
    answers: bool | None
    out: Name | None
    overwrite: bool | None


class ExportKeywords(_Publishing, _Reading, total=False):
    prompt_column: str | None
    response_column: str | None
    revision: str | None
    out: Name | None
    merge: bool | None
    gguf: bool | None
    dtype: Literal["fp32", "bf16", "fp16", "f16", "q8_0", "q4_1"] | None
