"""The statistics of `compare`, against scipy's own tests and on simulated arms."""

import random
from types import SimpleNamespace

import pytest
from scipy import stats

from launch.analysis import comparison, significance
from launch.runs.code.self_checks import Standing

BASELINE = {1: 3.301, 2: 3.297, 3: 3.306, 4: 3.299}


def test_shared_seeds_are_paired_and_the_rest_left_out():
    found = significance.difference(BASELINE, {3: 3.3005, 1: 3.297, 2: 3.294, 9: 2.0})
    theirs = stats.ttest_rel([3.297, 3.294, 3.3005], [3.301, 3.297, 3.306])
    assert (found.method, found.pairs) == ("paired", 3) and found.mean == pytest.approx(-0.0125 / 3)
    assert [found.p_value, *found.interval] == pytest.approx([theirs.pvalue, *theirs.confidence_interval()])


def test_other_seeds_take_welchs_test():
    arm = {4: 3.28, 5: 3.30, 6: 3.27}
    found = significance.difference(BASELINE, arm)
    theirs = stats.ttest_ind(list(arm.values()), list(BASELINE.values()), equal_var=False)
    assert (found.method, found.pairs) == ("unpaired", 1)
    assert [found.p_value, *found.interval] == pytest.approx([theirs.pvalue, *theirs.confidence_interval()])


@pytest.mark.parametrize(("arm", "mean"), [({2: 3.2}, -0.097), ({7: 3.2}, -0.10075)])
def test_one_seed_gives_no_interval(arm, mean):
    found = significance.difference(BASELINE, arm)
    assert (found.method, found.interval, found.p_value) == ("single", None, None)
    assert found.mean == pytest.approx(mean)


@pytest.mark.parametrize("seeds", [list(BASELINE), [7, 8, 9]])
def test_seeds_that_all_give_one_loss_count_as_one(seeds):
    pinned = dict.fromkeys(seeds, 3.2)
    for sides, mean in (((BASELINE, pinned), -0.10075), ((pinned, BASELINE), 0.10075)):
        found = significance.difference(*sides)
        assert (found.method, found.p_value, found.mean) == ("single", None, pytest.approx(mean))


def test_holm_counts_only_the_arms_that_were_tested():
    assert significance.holm([0.04, None, 0.01, 0.03]) == pytest.approx([0.06, None, 0.03, 0.06])


@pytest.mark.parametrize(("effect", "seeds"), [(0.2, 199), (0.5, 34), (0.8, 15), (0.01, None), (0, None), (90, 4)])
def test_the_seeds_needed_are_those_of_the_usual_power_tables(effect, seeds):
    found = significance.Difference("paired", 3, 3, mean=-effect, spread=1.0)
    assert significance.seeds_needed(found, tests=1) == seeds


@pytest.mark.parametrize(("count", "paired"), [(1, True), (3, True), (1, False)])
def test_about_one_verdict_in_twenty_claims_a_difference_that_is_not_there(count, paired, monkeypatch):
    monkeypatch.setattr(significance, "seeds_needed", lambda *_: None)  # it is slow, and decides no verdict
    rng = random.Random(0)

    def arm(seeds, luck):
        losses = {seed: 3.3 + luck[seed] + rng.gauss(0, 0.002) for seed in seeds}
        return SimpleNamespace(
            losses=losses,
            settings={"validation": ""},
            diverged=[],
            missing=[],
            self_check=Standing(),
            has_unequal_repeats=False,
        )

    trials = 1000
    claims = 0
    for _ in range(trials):
        luck = [rng.gauss(0, 0.004) for _ in range(10)]
        baseline = arm(range(3) if paired else range(5), luck)
        others = [arm(range(3) if paired else range(5, 10), luck) for _ in range(count)]
        claims += any(each.outcome in ("better", "worse") for each in comparison.compare(baseline, others))
    assert 0.03 <= claims / trials <= 0.07
