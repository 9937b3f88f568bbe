"""All that is known of earlier formats (internals/formats.md). Each function brings one file's JSON up to today's."""

from typing import Any

Json = dict[str, Any]

_SHAPES_OF_VERSION_1 = {  # the built-in ones, by family, layers and width
    ("llama", 4, 96): "llama-465k",
    ("llama", 4, 128): "python-stdlib",
    ("qwen2", 6, 384): "qwen2-19m",
    ("llama", 4, 256): "builtin:5m",
    ("llama", 6, 384): "builtin:20m",
    ("llama", 12, 512): "builtin:60m",
    ("llama", 16, 768): "builtin:125m",
    ("llama", 24, 1024): "builtin:350m",
}
_FILES_OF_VERSION_4 = {"dpo": ["reference.safetensors"], "grpo": ["completions.jsonl"]}
_LATER_FLAGS = ("system_column", "ignore_columns", "schema", "api_model", "api_concurrency", "api_timeout")
_LATER_INFO = ("ignored_columns", "parse_special_tokens", "longest_response", "reasons", "local_base", "schema")


def _run_1_to_4(run: Json) -> None:
    """It left out, or stored as null, what meant the only behaviour that there was."""
    identity, chosen = run["identity"], run["chosen"]
    implied: Json = {"state_precision": "fp32"}
    if run["command"] == "finetune":
        implied |= {"base_precision": "auto", "share_starts": False, "objective": "sft"}
    if identity.get("precision") == "fp8":
        implied |= {"fp8_backend": "torch", "fp8_scaling": "current"}
    identity |= {name: identity.get(name) or value for name, value in implied.items()}
    if "pace" in chosen:
        chosen["throughput"] = chosen.pop("pace")
    outline = tuple(identity.get(f"model.{key}") for key in ("model_type", "num_hidden_layers", "hidden_size"))
    if outline in _SHAPES_OF_VERSION_1:
        chosen.setdefault("shape", _SHAPES_OF_VERSION_1[outline])


def _run_4_to_5(run: Json) -> None:
    """It stored no rows, so it has no `inputs`, and reads its sources once more."""
    chosen, objective = run["chosen"], "grpo" if run["settings"].get("reward") else run["identity"].get("objective")
    chosen.pop("reading", None)
    chosen.setdefault("scores_overlap", True)
    chosen["least_held_out"] = 5
    if run["command"] == "finetune":
        run["identity"]["old_rows"] = 0
    else:
        run["identity"] |= {"dropout": 0.0, "sampled_softmax": False}
        chosen["shifts_windows"] = False
    chosen["files"] = _FILES_OF_VERSION_4.get(str(objective), [])
    for old, new in (("reward_codes", "codes"), ("new_rewards_from", "new_code_from")):
        if old in chosen:
            chosen[new] = chosen.pop(old)


def run_json(run: Json, version: int) -> None:
    if version < 4:
        _run_1_to_4(run)
    if version < 5:
        _run_4_to_5(run)


def state_json(state: Json, version: int) -> None:
    """Version 1 had a key for each of its four losses, and no trend, which a resume rebuilds from metrics.jsonl."""
    if version < 3:
        state.setdefault("initial", {"eval_loss": state.get("initial_eval_loss")})
        state.setdefault("latest", {"loss": state.get("loss"), "eval_loss": state.get("eval_loss")})
        state.setdefault("best", {"eval_loss": state.get("best_eval_loss")})
        state |= {"trend": {}, "computed_tokens": state.get("tokens")}


def progress_json(progress: Json, version: int) -> None:
    if version < 2:
        progress["lacks"] = ["confidence"]


def for_progress_json(flags: Json, info: Json) -> tuple[Json, Json]:
    """Keys that came later count in a job's fingerprint only where they are set, so that a stopped job goes on."""
    flags = {name: value for name, value in flags.items() if value or name not in _LATER_FLAGS}
    return flags, {name: value for name, value in info.items() if value or name not in _LATER_INFO}


def rounding_site(parameter: str) -> str:
    """The name that seeds a weight's stochastic rounding, which is the one that it had in version 1."""
    return parameter.replace("mixer", "attention")
