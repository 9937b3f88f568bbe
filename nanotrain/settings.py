"""Every command's flags. A recipe's keys are the same names. Nothing slow is imported, so --help is quick."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from nanotrain.errors import UserError

LENGTHS = ("steps", "epochs", "tokens", "minutes")
MAY_CHANGE_ON_RESUME = (
    *("recipe", "out", "device", "threads", "recompute", "pass_tokens", "extend", "dry_run", "sample_prompt"),
    *("eval_every", "save_every", "save_minutes", "keep", "log_every", "stop_after_minutes"),
    *("shard", "compile", "track", "push", "public"),
)

_POSITIVE = (
    *(*LENGTHS, "data_tokens", "batch_size", "grad_accum", "seq_len", "vocab_size", "lr", "threads", "pass_tokens"),
    *("embedding_lr", "eval_every", "save_minutes", "keep", "log_every", "stop_after_minutes"),
    *("lora_rank", "lora_alpha", "max_new_tokens", "top_p"),
)
_BELOW_ONE = ("eval_fraction", "betas", "lora_dropout")
_LARGEST = {"threads": 4096, "lora_rank": 1 << 14, "batch_size": 1 << 20, "grad_accum": 1 << 20, "top_p": 1}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_number(name: str, value: float) -> None:
    largest = _LARGEST.get(name, 1 << 62)
    if name in _BELOW_ONE:
        fits, wanted = 0 <= value < 1, "at least 0 and below 1"
    elif value > largest:
        fits, wanted = False, f"at most {largest:,}"
    else:
        fits, wanted = (value > 0, "above 0") if name in _POSITIVE else (value >= 0, "0 or more")
    if not fits or not math.isfinite(value):
        raise UserError(f"{flag(name)} is {value}, and must be {wanted}.")


@dataclass(kw_only=True)
class Settings:
    from_recipe = frozenset[str]()  # the names that a recipe set and no flag did; not a flag itself
    from_flags = frozenset[str]()  # nor is this

    def is_set(self, name: str) -> bool:
        return name in self.from_recipe or name in self.from_flags

    def check(self) -> None:
        for name, value in self.as_json().items():
            for item in value if isinstance(value, list) else [value]:
                if type(item) in (int, float):
                    _check_number(name, item)

    def as_json(self) -> dict[str, Any]:
        return {name: list(v) if isinstance(v, tuple) else v for name, v in dataclasses.asdict(self).items()}


@dataclass(kw_only=True)
class Reading(Settings):
    data: tuple[str, ...] = ()
    """Files, folders, globs or Hub data sets (owner/name[:config[:split]]), each with an optional @weight."""
    text_column: str | None = None
    """The column that holds the text, if it is not called text."""
    parse_special_tokens: bool = False
    """Turn special-token strings in the data into those tokens, for text that is formatted already."""


@dataclass(kw_only=True)
class Computing(Settings):
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    threads: int | None = None
    """CPU threads. By default, one a core."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the matmuls' operands. auto takes bf16 where the hardware has it."""


@dataclass(kw_only=True)
class Tokenizing(Reading):
    recipe: str | None = None
    """A built-in recipe, or a TOML file whose keys are these flags. Flags override it."""
    out: str | None = None
    """The folder to write to. By default, one under runs/."""


@dataclass(kw_only=True)
class Prompting(Settings):
    template: str = "auto"
    """auto, chat (the model's own), instruction, none, or a Jinja file."""
    prompt_column: str | None = None
    """The column that holds the prompt, if it is not recognised."""
    response_column: str | None = None
    """The column that holds the response, if it is not recognised."""


@dataclass(kw_only=True)
class Publishing(Settings):
    push: str | None = None
    """Upload the result to this Hub repository (owner/name), which is made private."""
    public: bool = False
    """Let --push make, or write to, a repository that everybody can read."""

    def check(self) -> None:
        super().check()
        if self.public and not self.push:
            raise UserError("--public is for uploads. Add --push owner/name, or leave it out.")


@dataclass(kw_only=True)
class Training(Publishing, Computing, Tokenizing):
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"  # type: ignore[assignment]
    """Of the matmuls' operands. auto takes bf16 where the hardware has it. fp8 is for the blocks' linear layers."""
    fp8_backend: Literal["torch", "te"] | None = None
    """torch._scaled_mm (the default), or Transformer Engine."""
    fp8_scaling: Literal["current", "delayed"] | None = None
    """For Transformer Engine: scales from each tensor as it is (the default), or from its history."""
    state_precision: Literal["fp32", "bf16"] = "fp32"
    """Of trained weights, gradients and moments. bf16 halves their memory, and is rounded stochastically."""
    compile: bool = True
    """Use torch.compile on a CUDA GPU."""
    shard: bool = False
    """Under torchrun, divide weights and optimizer among the processes (FSDP2) instead of copying them (DDP)."""
    track: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the lines of metrics.jsonl there."""
    eval_data: tuple[str, ...] = ()
    """Sources for the held-out loss, instead of a part of --data."""
    eval_fraction: float | None = None
    """The part of --data to hold out; 0 for none. By default a small one."""
    steps: int | None = None
    """The length of the run in optimizer steps. Without any length, it is one epoch."""
    epochs: float | None = None
    """The length of the run in passes over the data."""
    tokens: int | None = None
    """The length of the run in tokens, such as 334M or 1e9."""
    minutes: float | None = None
    """The length of the run in time: the step is measured, and the schedule planned to end by then."""
    batch_size: int = 8
    """Windows or rows in a step of one process, before --grad-accum multiplies them."""
    grad_accum: int = 1
    """Multiplies --batch-size. Memory depends on neither."""
    seq_len: int | None = None
    """Tokens in a window, or at most in a row. By default 1024, or the model's limit if that is lower."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """muon trains the blocks' matrices, and leaves the rest to AdamW. From scratch, it brings tuned defaults."""
    lr: float | None = None
    """The peak learning rate. By default it follows from the model and from --lora."""
    embedding_lr: float | None = None
    """The peak rate of the embedding and the head, if it is not --lr."""
    betas: tuple[float, float] = (0.9, 0.95)
    """AdamW's decay rates."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the learning rate falls to 0 after the warm-up. wsd holds it first, then falls in a line."""
    warmup: float = 0.05
    """A fraction of the run if below 1, else steps."""
    weight_decay: float = 0.1
    """Decoupled, as in torch.optim.AdamW."""
    clip: float = 1.0
    """The largest global gradient norm; 0 for no clipping."""
    seed: int = 0
    """Decides initial weights, data order, the held-out rows and dropout."""
    recompute: bool = False
    """Run each block again in the backward pass instead of keeping its activations. By default, if memory is short."""
    pass_tokens: int | None = None
    """Tokens in one forward pass. This changes memory and rounding only."""
    eval_every: int | None = None
    """Steps between held-out losses. By default up to ten times a run."""
    save_every: int = 0
    """Steps between checkpoints, beside those by the clock, for the best held-out loss and at the end."""
    save_minutes: float = 10
    """Minutes between checkpoints at most."""
    keep: int = 2
    """Newest checkpoints to keep, beside the best."""
    log_every: int = 1
    """Steps between lines of metrics.jsonl."""
    stop_after_minutes: float | None = None
    """Save and exit after this long. The same command goes on from there."""
    extend: bool = False
    """Allow a greater length than the run in --out was started with."""
    sample_prompt: str | None = None
    """A prompt for the trained model to continue or answer at the end."""
    dry_run: bool = False
    """Show what would be trained, and stop. No weights are loaded."""

    def check(self) -> None:
        super().check()
        if len(lengths := [flag(name) for name in LENGTHS if getattr(self, name) is not None]) > 1:
            raise UserError(f"{' and '.join(lengths)} each set the length of the run. Give one.")
        if self.warmup > 1 and self.warmup % 1:
            raise UserError(f"--warmup is {self.warmup}, and must be a fraction below 1 or a whole number of steps.")
        if self.seq_len == 1:
            raise UserError("--seq-len is 1, and must be 2 or more.")
        if (self.fp8_backend or self.fp8_scaling) and self.precision != "fp8":
            raise UserError("--fp8-backend and --fp8-scaling are for FP8. Add --precision fp8, or leave them out.")
        if self.fp8_scaling == "delayed" and self.fp8_backend != "te":
            raise UserError("--fp8-scaling delayed is Transformer Engine's. Add --fp8-backend te.")
        self._refuse_together("--optimizer muon", "--shard", "Muon needs each matrix whole")
        self._refuse_together("--optimizer muon", "--state-precision bf16", "Muon's update is not rounded for bf16")

    def _refuse_together(self, first: str, second: str, reason: str) -> None:
        def is_on(option: str) -> bool:
            name, _, wanted = option.removeprefix("--").partition(" ")
            value = getattr(self, name.replace("-", "_"))
            return value == wanted if wanted else value not in (None, False, "auto")

        if is_on(first) and is_on(second):
            is_implied = "muon" in first + second and "optimizer" in self.from_recipe
            cure = "Add --optimizer adamw, in place of the recipe's or size's Muon" if is_implied else "Leave one out"
            raise UserError(f"{first} and {second} do not go together: {reason}. {cure}.")


@dataclass(kw_only=True)
class Prepare(Tokenizing):
    """Trains or takes a tokenizer and writes token files. Give the folder to pretrain as --data."""

    tokenizer: str | None = None
    """A tokenizer.json, a NAME-vocab.json beside NAME-merges.txt, a folder or a Hub id. By default one is trained."""
    vocab_size: int | None = None
    """Of the tokenizer to train. By default the model's."""
    data_tokens: int | None = None
    """Stop tokenizing after this many tokens, such as 1B."""
    model: str | None = None
    """A recipe's shape, a config.json, or a model folder or Hub id to go on training."""
    size: Literal["5m", "20m", "60m", "125m", "350m"] | None = None
    """A Llama of about this many parameters, with Muon and tuned settings."""


@dataclass(kw_only=True)
class Pretrain(Training, Prepare):
    """Trains a language model on text. Without arguments: a small one, on Python's standard library."""

    batch_size: int = 16
    """Windows in a step of one process, before --grad-accum multiplies them."""


@dataclass(kw_only=True)
class Finetune(Prompting, Training):
    """Fine-tunes a model on examples. With --lora alone: SmolLM2-135M-Instruct, on a few built-in ones."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hub id, a model folder, an adapter folder to go on from, or a run's --out."""
    lora: bool = False
    """Train LoRA adapters on a frozen model, instead of all weights."""
    lora_rank: int | None = None
    """By default 16."""
    lora_alpha: float | None = None
    """By default twice the rank."""
    lora_dropout: float | None = None
    """By default 0.05."""
    lora_targets: tuple[str, ...] = ()
    """Names of linear layers, such as q_proj v_proj. By default all in the blocks."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank) instead of alpha / rank."""
    base_precision: Literal["auto", "int8", "int4"] = "auto"
    """Of the frozen blocks' matrices. auto keeps their 16 bits; int8 is faster on a CPU, and int4 smallest."""
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: float = 0.0
    """Decoupled, as in torch.optim.AdamW."""

    def check(self) -> None:
        super().check()
        if self.base_precision != "auto" and not self.lora:
            raise UserError("--base-precision is for a frozen model, and without --lora all is trained. Add --lora.")
        for option in ("--optimizer muon", "--state-precision bf16", "--embedding-lr"):
            self._refuse_together("--lora", option, "that is for training all weights")
        for option in ("--precision fp8", "--shard"):
            self._refuse_together("--base-precision", option, "that takes weights in floating point")


@dataclass(kw_only=True)
class Generate(Computing):
    """Continues or answers a prompt. Without one, it is a chat."""

    model: str
    """A Hub id, a model folder, an adapter folder or a run's --out."""
    prompt: str | None = None
    """The text to continue or, with a template, the user's turn."""
    system: str | None = None
    """A system message, for a template."""
    template: str = "auto"
    """auto (as the model was trained), chat, instruction, none (just continue the text), or a Jinja file."""
    parse_special_tokens: bool = False
    """Turn special-token strings in the prompt into those tokens."""
    max_new_tokens: int = 200
    """Generation also stops at any of the model's end tokens."""
    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_k: int = 0
    """Sample among this many tokens; 0 for all."""
    top_p: float = 1.0
    """Sample among the likeliest tokens that together have this probability."""
    seed: int | None = None
    """Makes sampling repeatable."""


@dataclass(kw_only=True)
class Evaluate(Prompting, Computing, Reading):
    """Scores every row of the data."""

    model: str
    """A Hub id, a model folder, an adapter folder or a run's --out."""
    seq_len: int | None = None
    """Text is scored in windows of this length; other rows are cut to it. By default as the model was trained."""
    base_precision: Literal["auto", "int8", "int4"] = "auto"
    """Of the blocks' matrices, to see what finetune's flag of this name costs."""
    json: bool = False
    """Print one JSON object."""


@dataclass(kw_only=True)
class Export(Publishing):
    """Writes a plain transformers model folder or a GGUF file, and uploads results to the Hub."""

    model: str
    """A model folder, an adapter folder, a run's --out or a Hub id."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    merge: bool = False
    """Add an adapter into its base model's weights."""
    gguf: bool = False
    """Write one file for llama.cpp and Ollama. An adapter is merged."""
    out: str | None = None
    """A folder, or with --gguf a file, that does not exist yet. By default, one beside --model."""
    dtype: Literal["fp32", "bf16", "fp16", "f16", "q8_0"] | None = None
    """By default fp32, and fp16 (f16) with --gguf, which also takes q8_0. Fewer bits round a small fine-tune away."""
