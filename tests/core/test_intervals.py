import pytest
from scipy.stats import binomtest

from vit_jax.core.intervals import wilson_interval


@pytest.mark.parametrize(("right", "count"), [(148, 150), (0, 7), (52, 52), (9090, 10_000)])
def test_the_interval_is_scipys(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right, count) == pytest.approx(tuple(expected), abs=1e-12)
