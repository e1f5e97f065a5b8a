"""A mixture passes if and only if it is a weighted mean of the validations, however alike they are."""

import functools

import pytest
import torch

from harness.errors import UserError
from harness.fixed_weights import refuse_false_mixture, with_validation


def validations(count, drift, seed, shape=(20, 1024)):
    """[count, rows, T] losses of a model that changes by about `drift` from each to the next."""
    generator = torch.Generator().manual_seed(seed)
    first = torch.empty(shape).exponential_(0.3, generator=generator)
    trend = torch.randn(shape, generator=generator)
    steps = drift * (trend + 0.1 * torch.randn(count, *shape, generator=generator))
    return (first + steps.cumsum(0)).abs()


def check(mixed, losses):
    refuse_false_mixture(mixed, functools.reduce(with_validation, losses, torch.empty(0)))


@pytest.mark.parametrize("drift", [0, 1e-6, 1e-4, 1e-2, 0.2])
@pytest.mark.parametrize(("count", "members"), [(1, 1), (3, 2), (16, 7), (100, 3), (100, 100)])
def test_a_weighted_mean_passes_only_if_its_weights_sum_to_one(count, members, drift):
    losses = validations(count, drift, seed=count + members)
    mixed = torch.zeros_like(losses[0])
    for number, member in enumerate(losses[-members:], start=1):
        mixed.lerp_((-member).exp(), 2 / (number + 1))
    check(mixed, losses)
    with pytest.raises(UserError, match="not to 1"):
        check(1.002 * mixed, losses)


def at(place, p):
    """The best member there, and the mean elsewhere."""
    mixed = p.mean(0)
    mixed[place] = p.amax(0)[place]
    return mixed


FALSE = {
    "a median": lambda p: p.median(0).values,
    "a trimmed mean": lambda p: p.sort(0).values[1:-1].mean(0),
    "a negative weight": lambda p: (1.001 * p[-1] - 0.001 * p[0]).abs(),
    "an epsilon": lambda p: p.mean(0) + 1e-9,
    "a gate at one position": lambda p: at((slice(None), -1), p),
    "a gate in the last row": lambda p: at(-1, p),
    "a gate at rare targets": lambda p: at(p[0] < 1e-7, p),
    "members whose rows are in another order": lambda p: (p[0] + p[1].flip(0)) / 2,
}


@pytest.mark.parametrize("name", FALSE)
def test_anything_else_is_refused(name):
    losses = validations(5, 0.2, seed=0)
    with pytest.raises(UserError, match="one fixed weight"):
        check(FALSE[name]((-losses).exp()), losses)


def test_losses_may_become_probabilities_in_place():
    losses = torch.rand(4, 8)
    samples = with_validation(torch.empty(0), losses)
    refuse_false_mixture(losses.neg_().exp_(), samples)
    assert torch.allclose(samples, -losses.log().view(1, -1), atol=1e-6)


def test_a_mixture_without_any_validation_is_refused():
    with pytest.raises(UserError, match="one fixed weight"):
        check(torch.full((4, 8), 0.5), [])
