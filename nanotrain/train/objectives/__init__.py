"""An objective says what is learned: which rows an example becomes, and the loss on them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nanotrain.data import Group
from nanotrain.model import Decoder
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch

if TYPE_CHECKING:
    from nanotrain.train.engine import Engine

Metrics = dict[str, float]


class Objective(ABC):
    unit = "rows"  # what its examples are called
    rows_per_group = 1  # at most
    groups_per_example = 1
    reads_groups = False  # whether `metrics` does in training, which a CUDA graph could not repeat
    has_values = False  # whether its groups have any, which `metrics` finds in `batch.values`
    uses_dropout = True
    at_start: Metrics | None = None  # its means before training, where those are the same on any data

    @abstractmethod
    def group(self, example: Any) -> Group:
        """What the model reads for one of the loader's examples."""

    @abstractmethod
    def metrics(self, head: TokenTable, hidden: Tensor, batch: Batch, groups: Sequence[Group]) -> dict[str, Tensor]:
        """Sums over one pass: "loss", and others to report. Each is divided by the weight of the step's groups,
        but a held-out "accuracy" by their number.

        `hidden` has a row for each of `batch.targets`, whose `sum_by_row` has the groups' rows in their order.
        """


class OnPolicy(Objective):
    """Its rows are what the model writes as it is now. `group` gives only the start that they will have."""

    max_new_tokens: int

    @abstractmethod
    def begin(self, engine: "Engine", has_start: bool) -> None:
        """Before any step or checkpoint changes the weights. `has_start` says that they are the run's first."""

    @abstractmethod
    def sample(self, engine: "Engine", examples: Sequence[Any], step: int, first: int) -> tuple[list[Group], Metrics]:
        """This rank's groups, and all ranks' metrics. `first` is the place of its examples among the step's."""

    @abstractmethod
    def score(self, engine: "Engine", examples: Iterable[Any]) -> Metrics:
        """Over all ranks' held-out examples. A higher "reward" is better."""

    @abstractmethod
    def sampling_bytes(self, model: Decoder, examples: int, mean_length: float) -> int:
        """The memory that it takes beside a step's."""
