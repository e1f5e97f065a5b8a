"""A step's time on an H100, by arithmetic on its trace. It is an estimate: nothing here is measured.

The rates are assumptions, and docs/reference/performance.md gives their basis. Changing one is not a speed-up.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from .traces import Call

PRODUCT_FLOPS = {1: 1200e12, 2: 680e12, 4: 45e12}  # per second, by the bytes of an input value
BANDWIDTH = 2.8e12  # bytes per second
SHORTEST_KERNEL = 2e-6  # seconds
# On an H100, torch's scaled_dot_product_attention runs cuDNN's kernel. One without a rate here takes the lowest.
ATTENTION_FLOPS = {"flex": 300e12, "cudnn": 450e12, "sdpa": 450e12, "fa3": 500e12}
# The attention kernels' own operators, whose time follows from their FLOPs and not from their bytes.
ATTENTION_OPERATOR = (
    r"triton_tem_.*flex|_scaled_dot_product|_flash_attention|_efficient_attention|.*::(.*attn|sdpa|fa4)"
)

KINDS = ("products", "compiled elementwise", "eager", "attention")


@dataclass(frozen=True)
class Calibration:
    """How real steps of one size of model exceeded the sum of their kernels."""

    parameters: float
    factor: float
    communication: float  # the seconds of it that no computation hides


CALIBRATIONS = (Calibration(317e6, 1.12, 0.004), Calibration(1444e6, 1.09, 0.020))  # tiny's and slow's


@dataclass
class Cost:
    launches: float = 0
    bytes: float = 0
    seconds: float = 0

    def add(self, other: Cost, weight: float = 1) -> None:
        self.launches += weight * other.launches
        self.bytes += weight * other.bytes
        self.seconds += weight * other.seconds


Costs = dict[tuple[str, str], Cost]  # by the kernel's kind and name


def product_cost(call: Call) -> tuple[str, Cost]:
    m, n, k, batch, input_bytes, output_bytes, adds, aligned = map(int, call[1:])
    moved = batch * ((m + n) * k * input_bytes + m * n * output_bytes * (1 + adds))
    flops = 2 * m * n * k * batch
    seconds = max(flops / PRODUCT_FLOPS[input_bytes], moved / BANDWIDTH, SHORTEST_KERNEL)
    name = f"{batch} x {m} x {n} x {k} in {8 * input_bytes} bits"
    return name if aligned else f"{name}, unaligned", Cost(1, moved, seconds)


def streaming_cost(launches: int, moved: int) -> Cost:
    return Cost(launches, moved, max(moved / BANDWIDTH, SHORTEST_KERNEL))


def operator_cost(name: str, moved: int, calls: list[Call]) -> tuple[str, Cost]:
    """The kind and cost of what an operator asked for itself, beside matrix products."""
    launches = sum(call[0] == "kernel" for call in calls)
    if re.match(ATTENTION_OPERATOR, name):
        return "attention", Cost(launches)
    if name.startswith("triton_"):
        return "compiled elementwise", streaming_cost(launches, moved)
    if any(call[0] == "gemm" for call in calls):  # as addmm copies its first argument, before it adds to the copy
        moved = sum(2 * int(call[2]) for call in calls if call[0] == "copy")
    return "eager", streaming_cost(launches, moved)


def costs_of(step: list[Call]) -> Costs:
    costs: Costs = defaultdict(Cost)
    open_operators: list[list[Call]] = [[]]  # the calls of each, the innermost last
    for call in step:
        if call[0] == "begin":
            open_operators.append([])
        elif call[0] == "end":
            calls = open_operators.pop()
            if any(its[0] in ("kernel", "copy", "memset") for its in calls):
                kind, cost = operator_cost(call[1], int(call[2]), calls)
                costs[kind, call[1]].add(cost)
        elif call[0] == "attention":
            rate = ATTENTION_FLOPS.get(call[1], min(ATTENTION_FLOPS.values()))
            costs["attention", call[1]].add(Cost(seconds=int(call[2]) / rate))
        else:
            open_operators[-1].append(call)
            if call[0] == "gemm":
                name, cost = product_cost(call)
                costs["products", name].add(cost)

    # A kernel that no operator accounts for would be free.
    if unexplained := [call[1] for call in open_operators[0] if call[0] == "kernel"]:
        raise ValueError(f"the kernel {unexplained[0]} was launched outside any operator, so its bytes are unknown")
    return costs


def mean_of(several: list[Costs]) -> Costs:
    mean: Costs = defaultdict(Cost)
    for costs in several:
        for key, cost in costs.items():
            mean[key].add(cost, 1 / len(several))
    return mean


def by_kind(costs: Costs) -> dict[str, Cost]:
    totals = {kind: Cost() for kind in KINDS}
    for (kind, _), cost in costs.items():
        totals[kind].add(cost)
    return totals


def step_seconds(costs: Costs, parameters: int, ranks: int) -> float:
    """The kernels' sum, with the calibration of the model that is nearest in size."""
    nearest = min(CALIBRATIONS, key=lambda known: abs(known.parameters - parameters))
    seconds = nearest.factor * sum(cost.seconds for cost in costs.values())
    return seconds + nearest.communication if ranks > 1 else seconds
