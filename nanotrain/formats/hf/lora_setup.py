"""From the LoRA flags, and the model or adapter that a run starts from, to an adapter_config.json."""

from typing import Any

from nanotrain.common import UserError
from nanotrain.config import defaults
from nanotrain.config.settings import flag
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.adapter_config import AdapterConfig, target_names
from nanotrain.formats.hf.pretrained import Pretrained

PEFT_KEYS = {  # by flag
    "lora_rank": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "rslora": "use_rslora",
    "lora_targets": "target_modules",
}
_PEFT_DEFAULTS = {"r": 8, "lora_alpha": 8, "lora_dropout": 0.0, "use_rslora": False}


def _sorted_names(targets: Any) -> tuple[str, ...]:
    return (targets,) if isinstance(targets, str) else tuple(sorted(targets or ()))


def as_flags(config: AdapterConfig | None) -> dict[str, Any]:
    if not config:
        return {}
    values = {name: config.json.get(key) for name, key in PEFT_KEYS.items()}
    return values | {"lora_targets": _sorted_names(values["lora_targets"])}


def _continued(config: AdapterConfig, given: dict[str, Any]) -> AdapterConfig:
    """Of an adapter that exists, only the dropout can change."""
    dropout = {"lora_dropout": given["lora_dropout"]} if "lora_dropout" in given else {}
    config = AdapterConfig(_PEFT_DEFAULTS | config.json | dropout, config.origin)
    for name, own in as_flags(config).items():
        wanted = given.get(name, own)
        if (set(wanted) != set(own)) if name == "lora_targets" else wanted != own:
            raise UserError(f"{config.origin} has {flag(name)} {own}, which cannot change. Leave the flag out.")
    return config


def adapter_config(start: Pretrained, lora: bool, flags: dict[str, Any]) -> AdapterConfig | None:
    """`flags` has the names in PEFT_KEYS. Without `lora`, there is no adapter and none of them may be set.

    A new adapter's dropout is None if it was not given, until the data is known.
    """
    given = {name: value for name, value in flags.items() if value not in (None, ()) and value is not False}
    if not lora:
        if given or start.adapter:
            what = f"{flag(next(iter(given)))} is for LoRA" if given else f"{start.name} is an adapter"
            raise UserError(f"{what}, and without --lora all weights are trained. Add --lora.")
        return None
    if start.adapter:
        start.adapter.check_trainable(model_folder.on_meta(start.spec), start.spec.family)
        return _continued(start.adapter.changed(revision=start.base_commit), given)
    rank = given.get("lora_rank", defaults.LORA_RANK)
    alpha = given.get("lora_alpha", 2 * rank)
    wanted = [name for names in flags["lora_targets"] for name in names.split(",") if name]
    family, for_peft = start.spec.family, dict[str, Any]()
    if family.transposed:
        for_peft["fan_in_fan_out"] = True
    if start.spec.wrapper and not family.adapter_alias:  # its other parts have layers of the same names
        for_peft["exclude_modules"] = f"({family.other_tensors}).*"
    return AdapterConfig.new(
        start.reference,
        start.base_commit,
        sorted(target_names(model_folder.on_meta(start.spec), family, wanted)),
        r=rank,
        lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,
        lora_dropout=given.get("lora_dropout"),
        use_rslora=flags["rslora"],
        **for_peft,
    )
