"""How far an accuracy may be from that on unlimited examples of the same kind."""

import math
from statistics import NormalDist


def wilson_interval(right: float, count: int) -> tuple[float, float]:
    """At 95% (Wilson, 1927). Unlike the usual two standard errors, it holds near 100% too."""
    z = NormalDist().inv_cdf(0.975)
    spread = z * math.sqrt(right * (count - right) / count + z**2 / 4)
    low, high = ((right + z**2 / 2 + side * spread) / (count + z**2) for side in (-1, 1))
    return max(low, 0), min(high, 1)
