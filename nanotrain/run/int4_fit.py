"""What a run's int4 base is fitted to."""

from nanotrain.common import console
from nanotrain.formats.hf import calibration
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.run.checkpoints import saved_adapter
from nanotrain.run.folder import RunFolder
from nanotrain.run.task import Task
from nanotrain.train.engine import Machine


def input_squares(
    task: Task, folder: RunFolder, machine: Machine, storage: Storage
) -> calibration.StoredStatistics | None:
    """A run that has saved keeps its base. None is plain rounding, which runs before release 0.7 have."""
    assert task.start
    if folder.stored and (saved := saved_adapter(folder.path, folder.final)):  # not one that --overwrite replaces
        return calibration.read(saved)
    if (squares := calibration.read(task.start.folder)) is not None:
        return squares
    console.say("Fitting the int4 base to the first rows")
    return calibration.measure(task.start, machine.device, storage, task.training_rows())
