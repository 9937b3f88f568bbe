import pytest
import torch

from nanotrain.ops import backend
from nanotrain.ops.native import library


@pytest.fixture(params=library.runnable())
def instruction_set(request):
    with backend.use(request.param) as chosen:
        yield chosen.library


@pytest.fixture(params=[library.runnable()[0], "reference"])
def either_backend(request):
    with backend.use(request.param):
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def restored_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
