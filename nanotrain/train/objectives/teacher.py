"""Distillation's targets: a teacher's likeliest tokens at each scored one. They are computed before the student is
built, and kept in the run, so the two models are never in memory together."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from nanotrain.common import UserError, console, files
from nanotrain.data import Example, Group, packing
from nanotrain.formats.arrays import ArrayFile
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.model import Decoder
from nanotrain.ops import hardware
from nanotrain.train.machine import Machine, why_no_sharing
from nanotrain.train.trainer import MicroBatch

TOP = 32
_FILE_TOKENS, _PASS_TOKENS, _LOGITS_AT_ONCE = 1 << 14, 2048, 256  # a kill loses at most one file's work


def _file(name: str) -> ArrayFile:
    return ArrayFile(name, 1, "the teacher scores those rows again")


def _parts(rows: Iterable[Example]) -> Iterator[list[Example]]:
    part, tokens = [], 0
    for row in rows:
        part.append(row)
        if (tokens := tokens + row.length) >= _FILE_TOKENS:
            yield part
            part, tokens = [], 0
    yield from [part] if part else []


class Teacher:
    def __init__(self, name: str, content: str | None = None) -> None:
        """A run that has begun knows the fingerprint of its `content`, and needs the model only for new rows."""
        self.name, self._content = name, content
        self._known: dict[int, np.ndarray] = {}  # by a row's key, (targets, 2 * TOP): ids, and their probabilities

    @functools.cached_property
    def start(self) -> Pretrained:
        start = Pretrained(self.name)
        if self._content not in (None, self._content and start.content()):
            raise UserError(f"the teacher {self.name} has changed since the run began. Restore it.")
        return start

    @functools.cached_property
    def content(self) -> str:
        return self._content or self.start.content()

    def storage(self, machine: Machine) -> Storage:
        precision = machine.precision if machine.precision in ("fp32", "bf16") else "auto"
        precision = hardware.choose_precision(precision, machine.device, self.start.spec.family.overflows_fp16)
        return Storage(hardware.DTYPES[precision], True)

    @torch.no_grad()
    def _scored(self, model: Decoder, rows: Sequence[Example], machine: Machine) -> np.ndarray:
        groups, found, size = list(map(Group.of, rows)), dict[int, torch.Tensor](), self.start.tokenizer.size
        self.start.spec.check_length(longest := max(row.length for row in rows))
        shares = not why_no_sharing(model, machine, longest)
        for part in packing.passes(groups, _PASS_TOKENS, shares):
            batch = packing.collate(part, shares)
            chunks = model(batch.to(model.device)).split(_LOGITS_AT_ONCE)
            tops = (model.lm_head.logits(x.float())[:, :size].softmax(1).topk(min(TOP, size)) for x in chunks)
            values = torch.cat([torch.cat([ids.float(), probabilities], 1) for probabilities, ids in tops]).cpu()
            if not values.isfinite().all():
                raise UserError("the teacher's output is not finite. Check its weights, or try --precision fp32.")
            found |= MicroBatch(batch, part).by_group(values)
        return torch.cat([found[id(group)] for group in groups]).numpy()

    def _add(self, arrays: dict[str, np.ndarray]) -> None:
        self._known.update(zip(arrays["keys"].tolist(), np.split(arrays["top"], arrays["ends"][:-1]), strict=True))

    def score(self, folder: Path, examples: Iterable[Group], machine: Machine) -> None:
        """Reads what `folder` has, and adds what it lacks. After a kill, the same rows fall into the same files."""
        prefix = f"teacher-{self.content[:16]}-"
        for path in sorted(folder.glob(f"{prefix}*.safetensors")):
            if arrays := _file(path.name).read(folder):
                self._add(arrays)
        rows = {row.key: row for example in examples for row in example.rows if row.key not in self._known}
        if not rows:
            return
        console.say(f"Scoring {len(rows):,} rows with the teacher, {self.name}")
        model = self.start.load(machine.device, self.storage(machine))
        files.make_folder(folder)
        with console.progress("Teacher", len(rows), unit=" rows") as bar:
            for part in _parts(rows.values()):
                keys, ends = np.array([row.key for row in part], np.uint64), np.cumsum([row.targets for row in part])
                arrays = {"keys": keys, "ends": ends, "top": self._scored(model, part, machine)}
                _file(f"{prefix}{files.fingerprint(keys.tolist())[:16]}.safetensors").write(folder, arrays)
                self._add(arrays)
                bar.update(len(part))

    def with_targets(self, examples: Sequence[Group]) -> list[Group]:
        return [example._replace(token_values=[self._known[row.key] for row in example.rows]) for example in examples]
