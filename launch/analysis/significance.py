"""Whether a difference between two arms is more than the noise of their seeds."""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .arms import Seed

ALPHA = 0.05  # the significance level
POWER = 0.8  # the chance of finding a real difference, for which the number of seeds is suggested
MOST_SEEDS = 1000


@dataclass(frozen=True)
class Difference:
    """Arm minus baseline."""

    method: str  # paired, unpaired (Welch's test), or single: too few seeds to estimate the noise
    pairs: int  # the seeds that both have
    seeds: int  # those that were used, on the side with fewer
    mean: float
    interval: tuple[float, float] | None = None  # 95%, for this arm alone
    p_value: float | None = None  # likewise
    spread: float | None = None  # the standard deviation of one seed's difference


def t_test(mean: float, error: float, degrees: float) -> tuple[tuple[float, float], float]:
    """The confidence interval and the two-sided p-value, from a standard error and its degrees of freedom."""
    from scipy import stats

    if error == 0:  # every seed gave the same difference
        return (mean, mean), float(mean == 0)
    margin = error * float(stats.t.ppf(1 - ALPHA / 2, degrees))
    p_value = 2 * float(stats.t.sf(abs(mean) / error, degrees))
    return (mean - margin, mean + margin), p_value


def paired(differences: list[float]) -> Difference:
    """A paired t-test. Runs with one seed share their initialisation and data order, so that noise cancels."""
    count = len(differences)
    mean = statistics.fmean(differences)
    spread = statistics.stdev(differences)
    interval, p_value = t_test(mean, spread / math.sqrt(count), count - 1)
    return Difference("paired", count, count, mean, interval, p_value, spread)


def unpaired(baseline: list[float], arm: list[float], pairs: int) -> Difference:
    """Welch's t-test, which does not assume that the two sides have the same variance."""
    mean = statistics.fmean(arm) - statistics.fmean(baseline)
    variance = 0.0  # of one seed's difference
    squared_error = 0.0  # of the difference of the means
    uncertainty = 0.0  # the denominator of the Welch-Satterthwaite equation
    for side in (baseline, arm):
        sides_variance = statistics.variance(side)
        variance_of_mean = sides_variance / len(side)
        variance += sides_variance
        squared_error += variance_of_mean
        uncertainty += variance_of_mean**2 / (len(side) - 1)
    degrees = squared_error**2 / uncertainty if uncertainty else 1
    interval, p_value = t_test(mean, math.sqrt(squared_error), degrees)
    seeds = min(len(baseline), len(arm))
    return Difference("unpaired", pairs, seeds, mean, interval, p_value, math.sqrt(variance))


def varies(losses: Mapping[Seed, float]) -> bool:
    return len(set(losses.values())) > 1


def difference(baseline: Mapping[Seed, float], arm: Mapping[Seed, float]) -> Difference:
    """Each gives a loss for at least one seed. Seeds that all give one loss have had no effect, and count as one."""
    differences = [arm[seed] - baseline[seed] for seed in arm if seed in baseline]
    do_both_vary = varies(baseline) and varies(arm)
    if len(differences) > 1 and any(differences) and not do_both_vary:
        return Difference("single", len(differences), 1, statistics.fmean(differences))
    if len(differences) > 1:
        return paired(differences)
    if do_both_vary:
        return unpaired(list(baseline.values()), list(arm.values()), len(differences))
    if differences:
        return Difference("single", 1, 1, differences[0])
    mean = statistics.fmean(arm.values()) - statistics.fmean(baseline.values())
    return Difference("single", 0, 1, mean)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjusted so that the chance of any false claim among all the arms is at most ALPHA."""
    ranked = sorted((p_value, index) for index, p_value in enumerate(p_values) if p_value is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p_value, index) in enumerate(ranked):
        # Holm's step-down method: the smallest of n is multiplied by n, the next by n - 1, and the order is kept.
        highest = max(highest, (len(ranked) - rank) * p_value)
        adjusted[index] = min(1.0, highest)
    return adjusted


def power(effect: float, seeds: int, alpha: float) -> float:
    """The chance that a paired test finds a true difference of `effect` standard deviations."""
    from scipy import stats

    # Where the difference is real, the t statistic has a noncentral t distribution.
    threshold = stats.t.ppf(1 - alpha / 2, seeds - 1)
    return float(stats.nct.sf(threshold, seeds - 1, effect * math.sqrt(seeds)))


def seeds_needed(found: Difference, tests: int) -> int | None:
    """Seeds on each side that would show the difference, if it is as large as it seems. None if over MOST_SEEDS."""
    if not found.spread:
        return None
    effect = abs(found.mean) / found.spread
    counts = range(found.seeds + 1, MOST_SEEDS + 1)
    # Power grows with the seeds. ALPHA / tests is the strictest level that Holm's method can ask of an arm.
    place = bisect.bisect_left(counts, True, key=lambda seeds: power(effect, seeds, ALPHA / tests) >= POWER)
    return counts[place] if place < len(counts) else None
