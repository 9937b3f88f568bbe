"""Every command's flags, as frozen values. A recipe's keys and the API's keywords have the same names."""

import dataclasses
from dataclasses import MISSING, dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from nanotrain.common import UserError
from nanotrain.common.validation import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, up_to

LENGTHS = ("steps", "epochs", "tokens", "minutes")
_WHAT, _EXPORT, _LORA, _DATA, _LENGTH, _SAMPLING = "What to run", "Export", "LoRA", "Data", "Length", "Sampling"
_OPTIMIZER, _HARDWARE, _SAVING, _UPLOADING = "Optimizer and randomness", "Hardware", "Saving and reporting", "Uploading"
_OBJECTIVE, _API = "Objectives", "A model behind an API"
GROUPS = (
    _WHAT,
    _API,
    _EXPORT,
    _LORA,
    _OBJECTIVE,
    _DATA,
    _LENGTH,
    _SAMPLING,
    _OPTIMIZER,
    _HARDWARE,
    _SAVING,
    _UPLOADING,
)
_ROUNDED_BASES = ("--base-precision int8", "--base-precision int4")
_LOCAL = ("--template", "--revision", "--precision", "--base-precision", "--parse-special-tokens", "--schema auto")
CONFLICTS = (  # two options that do not go together, and why
    ("--optimizer muon", "--shard", "Muon needs each matrix whole"),
    ("--optimizer muon", "--state-precision bf16", "Muon's update is not rounded for bf16"),
    ("--lora", "--state-precision bf16", "bf16 state is for training all weights"),
    ("--lora", "--embedding-lr", "that rate is for training all weights"),
    *((base, "--precision fp8", "FP8 takes weights in floating point") for base in _ROUNDED_BASES),
    *((base, "--shard", "sharding takes weights in floating point") for base in _ROUNDED_BASES),
    ("--classify", "--reward", "each is an objective"),
    ("--classify", "--loss", "each is an objective"),
    ("--classify", "--template", "a classifier has a template of its own"),
    ("--classify", "--reasoning-column", "a classifier answers at once"),
    *(("--classify", base, "a classifier is saved whole") for base in _ROUNDED_BASES),
    ("--classify", "--shard", "a classifier is saved whole"),
    ("--classify", "--precision fp8", "FP8 is too coarse for its head"),
    *(("--api-model", local, "the server decides that") for local in _LOCAL),
    ("--reward", "--shard", "sampling needs each weight whole"),
    ("--reward", "--tokens", "how many tokens the model will write is not known"),
    ("--overwrite", "--extend", "one starts a run again, and the other goes on with it"),
    ("--overwrite", "--allow-new-data", "one starts a run again, and the other goes on with it"),
)
_NEEDS = (  # an option, and another without which it means nothing
    ("--public", "--push"),
    ("--fp8-backend", "--precision fp8"),
    ("--fp8-scaling", "--precision fp8"),
    ("--fp8-scaling delayed", "--fp8-backend te"),
    *((base, "--lora") for base in _ROUNDED_BASES),
    ("--api-concurrency", "--api-model"),
    ("--api-timeout", "--api-model"),
    ("--api-model", "--data"),
    ("--top-k", "--temperature"),
    ("--top-p", "--temperature"),
)

BatchSize = Annotated[int, up_to(1 << 20)]
_REPOSITORY = r"(?a)\A(?!.*(--|\.\.))(\w[\w.-]*/\w[\w.-]{0,95})?(?<![.-])\Z"
Repository = Annotated[str, Meta(pattern=_REPOSITORY, description="owner/name, in letters, digits and single - . or _")]
BasePrecision = Literal["auto", "float", "int8", "int4"]
_ENCODING = "The encoding of text files, such as cp1250. By default it is detected."
_CHOICES = "A file of allowed answers, one per line. auto takes the run's labels, and none allows any text."
_SCHEMA = "A JSON Schema that each answer must fit, or auto for that of the run's responses."
REWARDS = "exact_match, final_number, valid_json or FILE.py:FUNCTION"
_REVISION = "The branch, tag or commit of a model on the Hub, or of a local adapter's base."
_NEW_TOKENS = "The longest answer, in tokens. By default 200, or twice the longest known response."
_ANY_MODEL = "A Hub id, a model folder, an adapter folder or a run's --out."


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def name_of(option: str) -> str:
    """state_precision, for "--state-precision bf16"."""
    return option.split()[0].removeprefix("--").replace("-", "_")


def is_on(option: str, values: dict[str, Any]) -> bool:
    value, wanted = values.get(name_of(option)), option.partition(" ")[2]
    off = (1,) if option == "--top-p" else (None, False, "auto", "", ())
    return value == wanted if wanted else value not in off


def _flag(group: str, default: Any, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"group": group, "help": help})


def _same(kind: Any, name: str) -> Any:
    return _flag(default=kind.flags()[name].default, **kind.flags()[name].metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    @classmethod
    def command(cls) -> str:
        return cls.__name__.lower()

    @classmethod
    def flags(cls) -> dict[str, dataclasses.Field[Any]]:
        return {field.name: field for field in dataclasses.fields(cls) if field.metadata}

    def check(self) -> None:
        """Refuses flags that do not go together."""
        for first, second, reason in CONFLICTS:
            if is_on(first, vars(self)) and is_on(second, vars(self)):
                raise UserError(f"{first} and {second} do not go together: {reason}. Change or override one.")
        if vars(self).get("schema") and vars(self).get("choices") not in (None, "none"):
            raise UserError("--choices and --schema each say what an answer may be. Give one.")
        for option, needed in _NEEDS:
            are_both_its_flags = {name_of(option), name_of(needed)} <= vars(self).keys()
            if are_both_its_flags and is_on(option, vars(self)) and not is_on(needed, vars(self)):
                raise UserError(f"{option} means nothing without {needed}. Add {needed}, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    data: tuple[str, ...] = _flag(
        _WHAT,
        (),
        "Files, folders, globs or Hub data sets (owner/name[:config[:split]]). Options and a mixing weight may follow: "
        "a.csv#prompt=question,response=answer@2.",
    )
    encoding: str | None = _flag(_DATA, None, _ENCODING)
    text_column: str | None = _flag(_DATA, None, "The column that holds the text, if it is not called text.")


@dataclass(frozen=True, kw_only=True)
class Computing(Settings):
    revision: str | None = _flag(_WHAT, None, _REVISION)
    device: str = _flag(_HARDWARE, "auto", "auto, cpu, cuda, cuda:N or mps.")
    threads: Annotated[int, up_to(4096)] | None = _flag(_HARDWARE, None, "CPU threads. By default, one per core.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _flag(
        _HARDWARE, "auto", "The dtype of matmuls. auto takes bf16 where the hardware has it."
    )


@dataclass(frozen=True, kw_only=True)
class Tokenizing(Reading):
    recipe: str | None = _flag(_WHAT, None, "A built-in recipe, or a TOML file of these flags. Flags override it.")
    out: str | None = _flag(_WHAT, None, "The folder to write to. By default, one under runs/.")


@dataclass(frozen=True, kw_only=True)
class Prompting(Settings):
    """What is left out is as the model was trained here."""

    template: str = _flag(_DATA, "auto", "auto, chat (the model's own), chatml, instruction, none, or a Jinja file.")
    system: str | None = _flag(_DATA, None, "A system message for rows without one.")
    prompt_format: str | None = _flag(
        _DATA, None, 'Builds the prompt from columns in braces, as in "Intent of: {text}".'
    )
    prompt_column: str | None = _flag(_DATA, None, "The column that holds the prompt, if it is not recognised.")
    system_column: str | None = _flag(_DATA, None, "The column that holds a row's system message.")
    ignore_columns: tuple[str, ...] = _flag(_DATA, (), "Columns to leave out.")
    parse_special_tokens: bool | None = _flag(_DATA, None, "Read special-token strings in the data as those tokens.")


@dataclass(frozen=True, kw_only=True)
class Responding(Prompting):
    response_column: str | None = _flag(_DATA, None, "The column that holds the response, if it is not recognised.")
    reasoning_column: str | None = _flag(_DATA, None, "The column that holds reasoning to learn before the response.")


@dataclass(frozen=True, kw_only=True)
class Publishing(Settings):
    push: Repository | None = _flag(_UPLOADING, None, "Upload the result to this private Hub repository (owner/name).")
    public: bool = _flag(_UPLOADING, False, "Let --push use a public repository.")


@dataclass(frozen=True, kw_only=True)
class Training(Publishing, Computing, Tokenizing):
    dry_run: bool = _flag(_WHAT, False, "Show what would be trained, and stop. No weights are loaded.")
    overwrite: bool = _flag(_WHAT, False, "Start again in --out. Only what the earlier run wrote is deleted.")
    eval_data: tuple[str, ...] = _flag(_DATA, (), "Sources for the held-out loss, instead of a part of --data.")
    eval_fraction: Fraction | None = _flag(_DATA, None, "The part of --data to hold out, or 0. By default a small one.")
    names_data: bool = True  # no flag: false where the sources are those that the run in --out remembers
    allow_new_data: bool = _flag(_DATA, False, "Continue the run in --out although its data has changed.")

    steps: PositiveInt | None = _flag(_LENGTH, None, "The run's length in steps.")
    epochs: PositiveFloat | None = _flag(
        _LENGTH, None, "The run's length in epochs. By default 1, or up to 5 for labels and JSON."
    )
    tokens: PositiveInt | None = _flag(_LENGTH, None, "The run's length in tokens, such as 334M or 1e9.")
    minutes: PositiveFloat | None = _flag(_LENGTH, None, "The run's length in minutes, from the start of the command.")
    extend: bool = _flag(_LENGTH, False, "Continue the run in --out to a greater length.")
    batch_size: BatchSize = _flag(_LENGTH, 8, "Rows in a step of one process, before --grad-accum multiplies them.")
    grad_accum: BatchSize = _flag(_LENGTH, 1, "Multiplies --batch-size. Neither affects memory.")
    seq_len: Annotated[int, Meta(ge=2, le=1 << 30, description="from 2 to 1,073,741,824")] | None = _flag(
        _LENGTH,
        None,
        "The tokens in a window of text, or the most in a row. By default rows are not cut.",
    )

    optimizer: Literal["adamw", "muon"] = _flag(
        _OPTIMIZER, "adamw", "muon trains the blocks' matrices with Muon. It is the default with --size."
    )
    lr: PositiveFloat | None = _flag(
        _OPTIMIZER, None, "The peak learning rate. By default it follows from the model and data."
    )
    embedding_lr: PositiveFloat | None = _flag(_OPTIMIZER, None, "The learning rate of the embedding and the head.")
    schedule: Literal["cosine", "linear", "constant", "wsd"] = _flag(
        _OPTIMIZER, "cosine", "The learning rate schedule. wsd, the default with Muon, ends in a linear decay."
    )
    warmup: NonNegativeFloat = _flag(
        _OPTIMIZER, 0.05, "The warm-up, as a fraction of the run or in steps. With Muon, 0.02."
    )
    betas: tuple[Fraction, Fraction] = _flag(_OPTIMIZER, (0.9, 0.95), "AdamW's decay rates.")
    weight_decay: NonNegativeFloat = _flag(_OPTIMIZER, 0.1, "Weight decay, as in torch.optim.AdamW.")
    clip: NonNegativeFloat = _flag(_OPTIMIZER, 1.0, "The largest global gradient norm; 0 for no clipping.")
    seed: NonNegativeInt = _flag(_OPTIMIZER, 0, "Decides initial weights, data order, the held-out rows and dropout.")

    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = _flag(  # type: ignore[assignment]
        _HARDWARE, "auto", "The dtype of matmuls. auto takes bf16 where the hardware has it."
    )
    fp8_backend: Literal["torch", "te"] | None = _flag(_HARDWARE, None, "torch (the default), or Transformer Engine.")
    fp8_scaling: Literal["current", "delayed"] | None = _flag(
        _HARDWARE, None, "Transformer Engine's scaling recipe. By default current."
    )
    state_precision: Literal["fp32", "bf16"] = _flag(
        _HARDWARE,
        "fp32",
        "The dtype of trained weights, gradients and optimizer state.",
    )
    recompute: bool | None = _flag(_HARDWARE, None, "Activation checkpointing. By default it is on if memory is short.")
    pass_tokens: PositiveInt | None = _flag(_HARDWARE, None, "Tokens in a micro-batch. Fewer take less memory.")
    compile: bool = _flag(_HARDWARE, True, "Use torch.compile on a CUDA GPU.")
    cuda_graphs: bool = _flag(_HARDWARE, True, "Launch a compiled step as CUDA graphs.")
    self_check: bool = _flag(_HARDWARE, True, "On a GPU, compare the first step with the reference ops.")
    shard: bool = _flag(_HARDWARE, False, "Under torchrun, divide the model (FSDP2) instead of copying it (DDP).")

    eval_every: PositiveInt | None = _flag(_SAVING, None, "Steps between evaluations. By default there are up to ten.")
    save_every: NonNegativeInt = _flag(_SAVING, 0, "Also save a checkpoint every so many steps.")
    save_minutes: PositiveFloat = _flag(_SAVING, 10, "The most minutes between checkpoints.")
    keep: PositiveInt = _flag(_SAVING, 2, "How many recent checkpoints to keep, besides the best.")
    stop_after_minutes: PositiveFloat | None = _flag(
        _SAVING, None, "Save and exit after this time. The same command resumes."
    )
    log_every: PositiveInt = _flag(_SAVING, 1, "Steps between lines of metrics.jsonl.")
    sample_prompt: str | None = _flag(_SAVING, None, "A prompt for the trained model to continue or answer at the end.")
    track: tuple[Literal["tensorboard", "wandb"], ...] = _flag(_SAVING, (), "Also send the metrics to these trackers.")

    def check(self) -> None:
        super().check()
        lengths = [flag(name) for name in LENGTHS if getattr(self, name) is not None]
        if len(lengths) > 1:
            raise UserError(f"{' and '.join(lengths)} each set the length of the run. Give one.")
        if self.warmup > 1 and self.warmup % 1:
            raise UserError(f"--warmup is {self.warmup}, and must be a fraction below 1 or a whole number of steps.")


@dataclass(frozen=True, kw_only=True)
class Prepare(Tokenizing):
    """Trains or takes a tokenizer and writes token files. Give the folder to pretrain as --data."""

    size: Literal["auto", "5m", "20m", "60m", "125m", "350m"] | None = _flag(
        _WHAT, None, "A Llama of so many parameters. auto, the default with --minutes or --tokens, chooses a model."
    )
    model: str | None = _flag(
        _WHAT, None, "A config.json or recipe to train from scratch, or a model to go on training."
    )
    tokenizer: str | None = _flag(
        _DATA, None, "A tokenizer.json, NAME-vocab.json beside NAME-merges.txt, folder or Hub id. Else one is trained."
    )
    vocab_size: PositiveInt | None = _flag(
        _DATA, None, "The size of the tokenizer to train. By default it suits the model."
    )
    parse_special_tokens: bool = _flag(_DATA, False, "Read special-token strings in the data as those tokens.")
    vocab_may_grow: bool = False  # no flag: a recipe's vocab-size makes room for a larger tokenizer
    data_tokens: PositiveInt | None = _flag(_DATA, None, "Stop tokenizing after this many tokens, such as 1B.")


@dataclass(frozen=True, kw_only=True)
class Pretrain(Training, Prepare):
    """Trains a language model on text. Without arguments: a small one, on Python's standard library."""

    batch_size: BatchSize | None = _flag(  # type: ignore[assignment]
        _LENGTH, None, "Windows in a step of one process. By default 16, or what suits --size."
    )
    weight_decay: NonNegativeFloat | None = _flag(  # type: ignore[assignment]
        _OPTIMIZER, None, "Weight decay. From scratch, the default grows with the epochs."
    )
    dropout: Fraction | None = _flag(
        _OPTIMIZER, None, "Embedding and residual dropout. From scratch, the default grows with the epochs."
    )
    sampled_softmax: bool = _flag(
        _OPTIMIZER, False, "On a CPU, train on a sample of the vocabulary in each step. --size auto turns it on."
    )


@dataclass(frozen=True, kw_only=True)
class Finetune(Responding, Training):
    """Fine-tunes a model on examples. With --lora alone: SmolLM2-135M-Instruct, on a few built-in ones."""

    model: str = _flag(_WHAT, "HuggingFaceTB/SmolLM2-135M-Instruct", _ANY_MODEL)
    classify: bool = _flag(_WHAT, False, "Train a fast classifier on the model's first layers.")
    teacher: str | None = _flag(
        _WHAT, None, "A model of the same vocabulary to learn from. It also answers the rows that lack a response."
    )
    classify_layers: PositiveInt | None = _flag(
        _OBJECTIVE, None, "The layers that a classifier keeps. By default 2 to 12."
    )
    objective: Literal["auto", "sft", "classify", "dpo", "kto", "grpo", "custom"] = _flag(
        _OBJECTIVE, "auto", "auto is custom with --loss, grpo with --reward, dpo for rows of pairs, and else sft."
    )
    loss: str | None = _flag(_OBJECTIVE, None, "FILE.py:FUNCTION, a function of each row's log-probabilities.")
    dpo_beta: PositiveFloat | None = _flag(
        _OBJECTIVE, None, "DPO's beta. Higher stays nearer the reference model. By default 0.1."
    )
    kto_beta: PositiveFloat | None = _flag(_OBJECTIVE, None, "KTO's beta. By default 0.1.")
    kto_bad_weight: PositiveFloat | None = _flag(_OBJECTIVE, None, "KTO's weight for bad answers. By default 1.")
    reward: tuple[str, ...] = _flag(_OBJECTIVE, (), f"For GRPO: {REWARDS}. Several are summed.")
    group_size: Annotated[int, Meta(ge=2, le=4096, description="from 2 to 4,096")] | None = _flag(
        _OBJECTIVE, None, "Completions that GRPO samples for each prompt. By default 8."
    )
    max_new_tokens: PositiveInt | None = _flag(
        _OBJECTIVE, None, "The longest GRPO completion, in tokens. By default 200."
    )
    temperature: Annotated[float, Meta(ge=0.01, le=100, description="from 0.01 to 100")] | None = _flag(
        _OBJECTIVE, None, "GRPO's sampling temperature. By default 1."
    )
    kl_weight: NonNegativeFloat | None = _flag(_OBJECTIVE, None, "The weight of GRPO's KL penalty. By default 0.")
    allow_cuts: bool = _flag(_DATA, False, "Cut rows that are too long, instead of stopping.")
    old_rows: NonNegativeInt | None = _flag(_DATA, None, "How many rows of the run in --model to mix in.")
    share_starts: bool = _flag(_HARDWARE, True, "Compute a prefix that rows share only once.")
    batch_size: BatchSize | None = _flag(  # type: ignore[assignment]
        _LENGTH, None, "Rows, pairs or prompts in a step of one process. By default 8; for LoRA on many rows, 16."
    )
    lora: bool = _flag(_LORA, False, "Train LoRA adapters on a frozen model, instead of all weights.")
    lora_rank: Annotated[int, up_to(1 << 14)] | None = _flag(
        _LORA, None, "The rank. By default 16, or 32 for a classifier."
    )
    lora_alpha: PositiveFloat | None = _flag(_LORA, None, "LoRA's alpha. By default twice the rank.")
    lora_dropout: Fraction | None = _flag(
        _LORA, None, "The adapters' dropout. By default 0.05 for several epochs, else 0."
    )
    lora_targets: tuple[str, ...] = _flag(_LORA, (), "Linear layers, such as q_proj. By default all in the blocks.")
    rslora: bool = _flag(_LORA, False, "Scale by alpha / sqrt(rank) instead of alpha / rank.")
    base_precision: BasePrecision = _flag(
        _LORA, "auto", "Quantise the frozen weights. auto takes int8 where it is faster."
    )
    optimizer: Literal["adamw", "muon"] | None = _flag(  # type: ignore[assignment]
        _OPTIMIZER, None, "By default muon for SFT with LoRA and no --lr, and otherwise adamw."
    )
    betas: tuple[Fraction, Fraction] = _flag(_OPTIMIZER, (0.9, 0.999), "AdamW's decay rates.")
    weight_decay: NonNegativeFloat = _flag(_OPTIMIZER, 0.0, "Weight decay, as in torch.optim.AdamW.")

    def check(self) -> None:
        super().check()
        if self.classify and self.objective != "classify":
            raise UserError(
                f"--classify is an objective, and this run is {self.objective}. Leave one out, or choose another --out."
            )


@dataclass(frozen=True, kw_only=True)
class Generate(Prompting, Computing):
    """Continues or answers a prompt, or each row of a file. Without either, it is a chat."""

    model: str = _flag(_WHAT, MISSING, _ANY_MODEL)
    prompt: str | None = _flag(_WHAT, None, "The text to continue or, with a template, the user's turn.")
    data: tuple[str, ...] = _flag(_WHAT, (), "Rows to answer: files, folders, globs or Hub data sets.")
    out: str | None = _flag(_WHAT, None, "A .jsonl or .csv file for the rows of --data, each with its prediction.")
    overwrite: bool = _flag(_WHAT, False, "Replace --out, and the saved answers of another job.")
    choices: str | None = _flag(_WHAT, None, _CHOICES)
    schema: str | None = _flag(_WHAT, None, _SCHEMA)
    api_model: str | None = _flag(_API, None, "The model's name, where --model is an address such as http://HOST/v1.")
    api_concurrency: Annotated[int, up_to(256)] | None = _flag(_API, None, "Requests at once. By default 8.")
    api_timeout: PositiveFloat | None = _flag(_API, None, "Seconds to wait for a reply. By default 120.")
    encoding: str | None = _flag(_DATA, None, _ENCODING)
    base_precision: BasePrecision = _flag(_HARDWARE, "auto", "Quantise the weights, to save memory.")
    max_new_tokens: PositiveInt | None = _flag(_SAMPLING, None, _NEW_TOKENS)
    temperature: NonNegativeFloat = _flag(_SAMPLING, 0.0, "The sampling temperature. 0 is greedy.")
    top_k: NonNegativeInt = _flag(_SAMPLING, 0, "Sample among this many tokens; 0 for all.")
    top_p: Annotated[float, up_to(1)] = _flag(_SAMPLING, 1.0, "The probability mass for nucleus sampling.")
    seed: NonNegativeInt | None = _flag(_SAMPLING, None, "Makes sampling repeatable.")

    def check(self) -> None:
        super().check()
        if self.model.lower().startswith(("http://", "https://")) != bool(self.api_model):
            raise UserError("an API takes both --model, its address such as http://HOST/v1, and --api-model NAME.")
        if self.data and self.prompt is not None:
            raise UserError("--data and --prompt each say what to answer. Give one.")
        if self.data and not self.out:
            raise UserError("--data needs a file for its answers. Add --out answers.jsonl, or answers.csv.")
        for name in ("out", "overwrite", "prompt_column", "encoding"):
            if getattr(self, name) and not self.data:
                raise UserError(f"{flag(name)} means nothing without --data. Add --data, or leave it out.")
        if self.choices not in (None, "none") and self.temperature:
            raise UserError("--choices takes the likeliest answer, and --temperature draws one. Give one.")


@dataclass(frozen=True, kw_only=True)
class Evaluate(Responding, Computing, Reading):
    """Scores every row of the data, and checks the model's answers."""

    model: str = _flag(_WHAT, MISSING, _ANY_MODEL)
    seq_len: PositiveInt | None = _flag(
        _LENGTH, None, "Text is scored in windows of this length, by default as in training. Other rows are cut to it."
    )
    base_precision: BasePrecision = _flag(_LORA, "auto", "Quantise the weights, to save memory.")
    answers: bool = _flag(_WHAT, False, "Also answer each row's prompt greedily, and compare with its response.")
    choices: str | None = _flag(_WHAT, None, f"{_CHOICES} It implies --answers.")
    schema: str | None = _flag(_WHAT, None, f"{_SCHEMA} It implies --answers.")
    out: str | None = _flag(_WHAT, None, "A .jsonl or .csv file for each row with its answer. It implies --answers.")
    overwrite: bool = _flag(_WHAT, False, "Replace --out.")
    max_new_tokens: PositiveInt | None = _flag(_SAMPLING, None, _NEW_TOKENS)
    json: bool = _flag(_WHAT, False, "Print one JSON object.")

    @property
    def checks_answers(self) -> bool:
        return bool(self.answers or self.choices or self.schema or self.out)

    def check(self) -> None:
        super().check()
        if self.max_new_tokens and not self.checks_answers:
            raise UserError("--max-new-tokens means nothing without --answers. Add --answers, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class Serve(Computing):
    """Answers requests in OpenAI's protocol."""

    model: str = _flag(_WHAT, MISSING, _ANY_MODEL)
    host: str = _flag(_WHAT, "127.0.0.1", "The address to listen on. One that other machines reach needs --api-key.")
    port: Annotated[int, Meta(ge=0, le=65535, description="from 0 to 65,535")] = _flag(
        _WHAT, 8000, "The port. 0 takes a free one."
    )
    api_key: str | None = _flag(_WHAT, None, "The key that clients must send. By default NANOTRAIN_API_KEY, if set.")
    schema: str | None = _flag(_WHAT, None, f"{_SCHEMA} A request may bring its own.")
    choices: Literal["none"] | None = _flag(_WHAT, None, "none lets a model that was trained on labels write any text.")
    template: str = _same(Prompting, "template")
    system: str | None = _same(Prompting, "system")
    prompt_format: str | None = _same(Prompting, "prompt_format")
    base_precision: BasePrecision = _same(Generate, "base_precision")
    max_new_tokens: PositiveInt | None = _same(Generate, "max_new_tokens")


@dataclass(frozen=True, kw_only=True)
class Export(Publishing):
    """Writes a plain transformers model folder or a GGUF file, and uploads results to the Hub."""

    model: str = _flag(_WHAT, MISSING, _ANY_MODEL)
    revision: str | None = _flag(_WHAT, None, _REVISION)
    out: str | None = _flag(_WHAT, None, "A new folder, or with --gguf a new file. By default, one beside --model.")
    merge: bool = _flag(_EXPORT, False, "Add an adapter into its base model's weights.")
    gguf: bool = _flag(_EXPORT, False, "Write one file for llama.cpp, and a Modelfile for Ollama. It merges too.")
    dtype: Literal["fp32", "bf16", "fp16", "f16", "q8_0", "q4_1"] | None = _flag(
        _EXPORT, None, "The weights' type. By default fp32, or f16 with --gguf."
    )
    data: tuple[str, ...] = _flag(
        _EXPORT, (), "Rows on which to measure what quantising costs. By default the held-out ones."
    )
    encoding: str | None = _flag(_DATA, None, _ENCODING)
    text_column: str | None = _flag(_DATA, None, "The column that holds the text, if it is not called text.")
    prompt_column: str | None = _flag(_DATA, None, "The column that holds the prompt, if it is not recognised.")
    response_column: str | None = _flag(_DATA, None, "The column that holds the response, if it is not recognised.")

    @property
    def reading(self) -> dict[str, Any]:
        """The flags that say how --data is read."""
        return {name: getattr(self, name) for name in ("encoding", "text_column", "prompt_column", "response_column")}

    def check(self) -> None:
        super().check()
        if not self.data and (given := [name for name, value in self.reading.items() if value]):
            raise UserError(f"{flag(given[0])} means nothing without --data. Add --data, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class Compare(Settings):
    """Shows what differs between runs and how each ended, and plots them together."""

    runs: tuple[str, ...] = _flag(_WHAT, (), "The folders that the runs had as --out.")
    data: tuple[str, ...] = _flag(_WHAT, (), "Rows on which to score each run, and tell a difference from noise.")
    out: str = _flag(_WHAT, "compare.png", "The file for the plot.")
    json: bool = _flag(_WHAT, False, "Print one JSON object.")


ONLY_FOR_RUNS = (  # flags of finetune whose work a Trainer leaves to the user's loop
    *("data", "eval_data", "eval_fraction", "allow_new_data", "encoding", "out", "overwrite", "dry_run"),
    *("classify", "classify_layers", "old_rows", "teacher"),
    *(
        name
        for name, field in Finetune.flags().items()
        if field.metadata["group"] in (_LENGTH, _SAVING, _UPLOADING) and name != "seq_len"
    ),
    *("schedule", "warmup", "compile", "cuda_graphs"),
)
SAMPLING = (  # flags of generate that may change from one call of a loaded model to the next
    *("system", "prompt_format", "prompt_column", "system_column", "ignore_columns", "choices", "schema"),
    *(name for name, field in Generate.flags().items() if field.metadata["group"] == _SAMPLING),
)
ONLY_FOR_COMMAND = ("prompt", "data", "out", "overwrite", "encoding", "api_model", "api_concurrency", "api_timeout")
POSITIONAL = ("runs",)  # settings that are given without their name
COMMANDS = {kind.command(): kind for kind in (Pretrain, Finetune, Prepare, Generate, Evaluate, Serve, Export, Compare)}
