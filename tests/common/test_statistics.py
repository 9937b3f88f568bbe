import random

import pytest
from scipy import stats

from nanotrain.common import statistics


@pytest.mark.parametrize("right,rows", [(0, 1), (1, 1), (0, 40), (38, 40), (40, 40), (2864, 3080)])
def test_the_interval_is_scipys(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert statistics.interval(right, rows) == pytest.approx(tuple(expected), abs=1e-6)


def test_right_and_wrong_answers_are_judged_as_by_the_exact_test():
    for wins in range(40):
        for losses in range(wins == 0, 40):
            exact = stats.binomtest(wins, wins + losses).pvalue
            found = statistics.is_beyond_noise([1] * wins + [-1] * losses + [0] * 50)
            assert found == (exact < 0.05) or 0.04 < exact < 0.05, (wins, losses)


def test_noise_seldom_passes_and_a_real_difference_mostly_does():
    draw = random.Random(0)

    def share(mean):
        return sum(statistics.is_beyond_noise(draw.gauss(mean, 1) for _ in range(32)) for _ in range(1000)) / 1000

    assert share(0) < 0.06 and share(0.7) > 0.9 and not statistics.is_beyond_noise([0, 0])
