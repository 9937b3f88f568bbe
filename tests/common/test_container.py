import pytest
import torch

from nanotrain.common import container
from nanotrain.ops import hardware


@pytest.mark.parametrize(
    "files,cores",
    [
        ({"a/b/cpu.max": "max 100000\n", "a/cpu.max": "250000 100000\n", "cpu.max": "800000 100000\n"}, [3, 8]),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [1]),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_quotas_of_both_versions(tmp_path, saved, files, cores):
    for name, text in (files | {"self/cgroup": "0::/a/b\n"}).items():
        saved(name, text)
    assert container.cores(tmp_path, tmp_path) == cores


@pytest.mark.parametrize("quota,given,threads", [(3, None, 3), (20, None, 8), (3, 5, 5)])
def test_a_quota_lowers_the_threads_unless_they_are_given(monkeypatch, quota, given, threads):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(container, "cores", lambda: [quota])
    torch.set_num_threads(8)
    hardware.choose_device("cpu", given)
    assert torch.get_num_threads() == threads
