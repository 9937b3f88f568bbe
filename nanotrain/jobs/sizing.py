"""--size auto, and what a finished run would gain from. docs/performance.md says how the rules were found."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from nanotrain.config.defaults import MOST_EPOCHS
from nanotrain.config.settings import Pretrain
from nanotrain.data import Example, Group, Source, Tally
from nanotrain.data.corpus.corpus import pieces_of
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.spec import Spec
from nanotrain.model import Decoder
from nanotrain.model.families.base import FULL
from nanotrain.model.families.hybrids import CONVOLUTION
from nanotrain.run import setup
from nanotrain.train.machine import Machine, free_memory
from nanotrain.train.objectives.pretraining import Pretraining
from nanotrain.train.trainer import Trainer

_LADDER = (  # of widths and layers
    *((32, 2), (48, 2), (64, 2), (64, 3), (96, 3), (96, 4), (128, 4), (160, 5), (192, 6), (256, 6), (320, 8)),
    *((384, 10), (512, 10), (640, 12), (768, 16), (1024, 20), (1280, 24), (1536, 28), (2048, 32)),
)
_BYTES_PER_TOKEN, _MOST_COUNTED_BYTES, _MOST_TIMED_TOKENS = 4, 1 << 24, 1 << 14
_PASS_TOKENS, _MANY_EPOCHS = 4096, 4
_ENDLESS_TOKENS = 1e9  # what an epoch of a Hub data set is taken for


def _power_of_two(number: float) -> int:
    return 1 << max(0, round(math.log2(max(1, number))))


def _tokens_needed(block_weights: int, epochs: float) -> float:
    """For a model to be ahead of a smaller one. Where the text repeats, weights gain on tokens."""
    return 45 * block_weights / min(6, max(1, epochs) ** (2 / 3))


def _text_bytes(settings: Pretrain, sources: Sequence[Source]) -> float:
    """A file's size says little where it is packed or has other columns, so its start is read."""

    def of(source: Source) -> float:
        if source.holds_tokens or not source.files:
            return _BYTES_PER_TOKEN * (source.token_limit or source.size / 2 or math.inf)
        size = 0
        for piece in pieces_of(source, settings.text_column, Tally()):
            if (size := size + len(piece.text.encode())) > _MOST_COUNTED_BYTES:
                return max(size, source.size)
        return size

    return min(max(1, sum(map(of, sources))), _BYTES_PER_TOKEN * (settings.data_tokens or math.inf))


def _vocab_size(width: int, text_tokens: float) -> int:
    """Tokens that a short text hardly has would be learned as impossible, the more so the longer the run."""
    return max(512, _power_of_two(min(text_tokens / 64, 16 * math.sqrt(text_tokens), 200 * width, 32_768)))


def _sized(spec: Spec, width: int, layers: int, vocab_size: int) -> Spec:
    """Every third layer from the last attends. After convolutions, attention soon learns to copy from its window."""
    kinds = [FULL if index and (layers - index) % 3 == 1 else CONVOLUTION for index in range(layers)]
    head_size = math.gcd(width, 32) if width < 256 else 64
    sizes = {"hidden_size": width, "intermediate_size": width * (2 if width < 256 else 3), "head_dim": head_size}
    sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // head_size)
    sizes |= {"vocab_size": vocab_size, "max_position_embeddings": max(256, _power_of_two(1.5 * width))}
    return spec.changed(**sizes, num_hidden_layers=layers, layer_types=kinds)


def _batch_size(tokens: float, text_tokens: float, length: int, processes: int) -> int:
    """For a run of so many tokens. An epoch keeps about a hundred steps, which weight decay needs to act."""
    return max(1, max(2048, _power_of_two(min(2 * math.sqrt(tokens), text_tokens / 100))) // length // processes)


def _tokens_a_second(settings: Pretrain, machine: Machine, spec: Spec, length: int, windows: int) -> float:
    """Of real steps on tokens that follow Zipf's law, in one process and uncompiled."""
    model, windows = Decoder(spec.config), max(1, min(windows, _MOST_TIMED_TOKENS // length))
    model.initialize(0)
    alone, objective = (
        Machine(device=machine.device, precision=machine.precision, checks_itself=False),
        Pretraining(settings.sampled_softmax),
    )
    trainer = Trainer(model.to(machine.device), objective, alone, _PASS_TOKENS, setup.optimizer_config(settings))
    tokens = (spec.config.vocab_size ** np.random.default_rng(0).random((windows, length + 1))).astype(np.int64)
    examples, times = [Group.of(Example(row, np.ones(length + 1, bool))) for row in tokens], []
    for _ in range(4):
        trainer.forward_backward(objective.prepare(trainer, examples))
        trainer.step(0.0)
        trainer.read()
        times.append(time.monotonic())
    return windows * length / max(1e-6, min(later - earlier for earlier, later in itertools.pairwise(times)))


def choose(
    settings: Pretrain, machine: Machine, base: Spec, sources: Sequence[Source], vocab_size: int | None
) -> tuple[dict[str, Any], int]:
    """The config.json and the batch size of the largest model that fits into memory and gets enough tokens.

    `vocab_size` is that of a given tokenizer. A head of its own learns faster, but also helps to memorize a short text.
    """
    text_tokens, processes, chosen = _text_bytes(settings, sources) / _BYTES_PER_TOKEN, machine.processes.size, None
    for width, layers in _LADDER:
        spec = _sized(base, width, layers, vocab_size or _vocab_size(width, text_tokens))
        model, length = model_folder.on_meta(spec), settings.seq_len or spec.max_length
        weights, estimate = model.count_block_weights(), setup.estimate_for(settings, machine, model, length, None)
        if chosen and estimate.peak(max(_PASS_TOKENS, length)) > 0.8 * free_memory(machine.device):
            break
        usual = settings.batch_size or _batch_size(_tokens_needed(weights, 1), text_tokens, length, processes)
        if settings.minutes:
            timed = spec.changed(max_position_embeddings=length)
            tokens = 0.8 * 60 * settings.minutes * processes * _tokens_a_second(settings, machine, timed, length, usual)
        elif settings.steps:
            tokens = settings.steps * usual * settings.grad_accum * length * processes
        else:
            tokens = settings.tokens or (settings.epochs or 1) * min(text_tokens, _ENDLESS_TOKENS)
        if chosen and min(tokens, MOST_EPOCHS * text_tokens) < _tokens_needed(weights, tokens / text_tokens):
            break
        spec = spec.changed(tie_word_embeddings=weights > text_tokens and tokens > _MANY_EPOCHS * text_tokens)
        chosen = spec.json, settings.batch_size or _batch_size(tokens, text_tokens, length, processes)
    assert chosen
    return chosen


def advice(block_weights: int, tokens: float, epochs: float, is_auto: bool) -> str:
    """Whether more text, more time or another size would lower the loss most."""
    ratio, repeats = tokens / _tokens_needed(block_weights, epochs), f"the run read its text {epochs:.0f} times"
    if epochs >= MOST_EPOCHS / 2:
        return f"More text would help most: {repeats}, and more time would gain little."
    if not is_auto and not 1 / 2 < ratio < 8:
        size = "smaller" if ratio < 1 else "larger"
        return f"A {size} model would reach a lower loss in the same time, and --size auto chooses one."
    if epochs >= _MANY_EPOCHS:
        return f"More time would help, and so would more text: {repeats}."
    return "More time would help most. The model's size suits this length, and there is text enough for a longer run."
