"""What a run leaves when it has finished: summary.json, loss.png and final/."""

import importlib.metadata
import platform
from typing import Any

import nanotrain
from nanotrain import console
from nanotrain.errors import UserError
from nanotrain.files import atomic, write_json
from nanotrain.jobs import audit, card
from nanotrain.jobs.work import Work
from nanotrain.train import hardware, plot, sharding
from nanotrain.train.checkpoints import Checkpoints
from nanotrain.train.plan import Plan
from nanotrain.train.run_folder import RunFolder
from nanotrain.train.step import Trainer


def _take_best(checkpoints: Checkpoints) -> int:
    state = checkpoints.trainer.state
    if state.best_eval_loss and state.initial_eval_loss and state.best_eval_loss > state.initial_eval_loss:
        console.say("warning: the held-out loss never fell below where it started. Try a lower --lr.")
    if not state.best_step or state.best_step == state.step:
        return state.step
    try:
        checkpoints.load_weights(state.best_step)
    except UserError as error:
        console.say(f"warning: {error} The result is the last step instead of the best.")
        return state.step
    console.say(f"The result is step {state.best_step:,}, which had the best held-out loss: {state.best_eval_loss:.3f}")
    return state.best_step


def _summary(work: Work, plan: Plan, trainer: Trainer, settings: dict[str, Any]) -> dict[str, Any]:
    state, device = trainer.state, trainer.engine.device
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "tokenizers", "safetensors")}
    return {
        "version": 1,
        "settings": settings | {"eval_every": plan.eval_every},
        "versions": {"nanotrain": nanotrain.__version__, "python": platform.python_version(), **libraries},
        "hardware": hardware.describe(device) | {"processes": trainer.world.size},
        "backend": hardware.kernels_name(device),
        "parameters": work.parameters(),
        "trained_parameters": work.parameters(only_trained=True),
        **work.counts,
        "mix": audit.shares(work.loader, plan),
        "notes": {description: count for description, count in work.tally.items() if count},
        "steps": state.step,
        "skipped_steps": state.step - state.updates,
        "tokens": state.tokens,
        "seconds": round(state.seconds, 2),
        "final_loss": state.loss,
        "initial_eval_loss": state.initial_eval_loss,
        "final_eval_loss": state.eval_loss,
        "best_eval_loss": state.best_eval_loss,
        "best_step": state.best_step,
    }


def finish(run: RunFolder, work: Work, plan: Plan, checkpoints: Checkpoints, settings: dict[str, Any]) -> None:
    trainer = checkpoints.trainer
    result_step = _take_best(checkpoints) if work.fine_tunes else trainer.state.step
    summary = _summary(work, plan, trainer, settings) | {"result_step": result_step}
    weights = sharding.gathered(trainer.parameters, trainer.world)

    def write() -> None:
        write_json(run.path / "summary.json", summary)
        plot.draw(run.path)
        with atomic(run.final) as partial:  # last, because it marks the run as finished
            partial.mkdir()
            checkpoints.saver.save(partial, weights)
            card.write(partial, summary, work.base)

    trainer.world.on_leader(write)
    if work.sample:
        console.say(f"\n{'After training' if work.fine_tunes else 'Sample'}:\n{work.sample(trainer.model)}\n")
    console.table({"Result": str(run.final), "Records": f"metrics.jsonl, summary.json and loss.png in {run.path}"})
