"""Each number in state.json comes back, also those that leave no trace in a short run's losses."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from commands import run, summary
from released.surface import STORED, copy_here, read_json

from nanotrain.common.files import with_checksum
from nanotrain.train.trainer import Trainer


def change_state(checkpoint, **changes):
    content = read_json(checkpoint / "state.json")
    content["state"] |= changes
    (checkpoint / "state.json").write_text(json.dumps(with_checksum(content)))
    return content["state"]


def test_a_resumed_run_takes_its_next_step_from_all_of_the_saved_state(tmp_path, finetuning, monkeypatch):
    flags = ["--eval-fraction", 0.2, "--eval-every", 1, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out"]
    run("finetune", *finetuning, *flags)
    rare = {"loss_scale": 512.0, "updates_at_this_scale": 7, "skipped_in_a_row": 2, "seconds": 90.0}
    saved = change_state(tmp_path / "out/checkpoints/step-1", **rare)
    found, launch = [], Trainer.forward_backward

    def watched(trainer, *rest):
        found.append(dataclasses.asdict(trainer.state))
        launch(trainer, *rest)

    monkeypatch.setattr(Trainer, "forward_backward", watched)
    run("finetune", *finetuning, *flags)
    assert found == [saved] and all(saved.values())


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_the_four_losses_of_version_1_reach_the_summary(tmp_path, monkeypatch, release):
    monkeypatch.chdir(tmp_path)
    copy_here(release)
    stored = read_json(STORED / release / "commands.json")["finished"]["lora"]
    out = Path(stored["out"])
    shutil.rmtree(out / "final")  # as if it was killed after its last checkpoint
    (out / "summary.json").unlink()
    change_state(out / "checkpoints/step-4", loss=1.0, initial_eval_loss=4.0, eval_loss=3.0, best_eval_loss=2.0)
    run(*stored["command"].split())
    names = "final_loss", "initial_eval_loss", "final_eval_loss", "best_eval_loss"
    assert [summary(out)[name] for name in names] == [1, 4, 3, 2]
