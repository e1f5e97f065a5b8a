"""Where a step's time goes, and which rank is slowest. Measuring it never waits for a GPU."""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness.ranks import World, node_name

# Communication is the time spent waiting for it. A transfer that the backward pass hides costs nothing.
PARTS = ("data", "forward", "backward", "communication", "optimizer")
COSTLIEST = 10


class Stopwatch:
    """On a GPU a mark is an event in the stream. It is read after the wait that every step has anyway."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.is_running = False  # only within a step of training
        self.marks: list[tuple[str, Any]] = []  # each part, and when it began
        self.events: list[Any] = []  # they are used again in each step

    def turn_to(self, part: str) -> None:
        """The time from now on is this part's."""
        if not self.is_running:
            return
        if not self.on_gpu:
            self.marks.append((part, time.perf_counter()))
            return
        if len(self.events) == len(self.marks):
            self.events.append(torch.cuda.Event(enable_timing=True))
        event = self.events[len(self.marks)]
        event.record()
        self.marks.append((part, event))

    def timing(self, batches: Iterator[Tensor]) -> Iterator[Tensor]:
        """The same batches. Asking for one begins a step."""
        while True:
            self.marks = []
            self.is_running = True
            self.turn_to("data")
            yield next(batches)

    def stop(self) -> None:
        self.turn_to("")
        self.is_running = False

    def seconds(self) -> list[float]:
        """Of each part, in the last step. They are 0 if an edited loop has not waited for the GPU."""
        spent = dict.fromkeys(PARTS, 0.0)
        if self.marks and (not self.on_gpu or self.marks[-1][1].query()):
            for (part, start), (_, end) in itertools.pairwise(self.marks):
                spent[part] += start.elapsed_time(end) / 1000 if self.on_gpu else end - start
        return list(spent.values())


class Passes:
    """When an engine has worked. An edit may have one work outside the step that it times."""

    def __init__(self) -> None:
        self.spans: list[list[float]] = []  # each from the start of the gradients to their end, or to the optimizer's
        self.first_use = math.inf  # of the model between two steps, as to choose the next one's rows
        self.preparing_since = math.inf  # when the last step had been recorded
        self.is_open = False  # whether an optimizer's step would belong to the last span
        self.seconds_off = 0.0

    def now(self) -> float:
        """The host's clock, without the time that was off ours."""
        return time.perf_counter() - self.seconds_off

    def note_use(self) -> None:
        if not self.is_open:
            self.first_use = min(self.first_use, self.now())

    def note_optimizer_step(self, *_: Any) -> None:
        """One of torch.optim, which an edit has brought. What has led up to it was training, and no diagnostic."""
        if not self.is_open:
            self.begin(min(self.first_use, self.now()))
            self.first_use = math.inf
        self.extend()

    def expect_step(self) -> None:
        """All that an edit does from here on prepares the next step, as a second model's choice of rows does."""
        self.expect_no_step()
        self.preparing_since = self.now()

    def expect_no_step(self) -> None:
        """What an edit does with the model after a step, up to its row of history, is a diagnostic."""
        self.first_use = math.inf
        self.preparing_since = math.inf
        self.is_open = False

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For trials, checks, scoring and saving. They end the last span."""
        start = self.now()
        before = self.spans, self.first_use, self.preparing_since
        self.spans = []
        yield
        self.spans, self.first_use, self.preparing_since = before
        self.seconds_off = time.perf_counter() - start
        self.is_open = False

    def begin(self, since: float | None = None) -> None:
        self.spans.append([since or self.now()] * 2)
        self.is_open = True

    def extend(self) -> None:
        if self.spans:
            self.spans[-1][1] = self.now()

    def take_all(self) -> float:
        """Their seconds. They are then forgotten."""
        seconds = sum(end - start for start, end in self.spans)
        self.spans = []
        self.expect_no_step()
        return seconds

    def take_outside(self, step_seconds: float) -> float:
        """Likewise, with the time that prepared the step that has just been timed, and without that step's own."""
        step_began = self.now() - step_seconds
        if self.spans:  # the last is the step's own, even if an edit has taken a diagnostic out of its seconds
            step_began = min(step_began, self.spans[-1][0])
        since = min(self.first_use, self.preparing_since, step_began)
        self.spans = [[start, min(end, since)] for start, end in self.spans if start < since]
        return step_began - since + self.take_all()


PASSES = Passes()  # of all the process's engines, as an edit may train a teacher with a second one


def note_use_of_model(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        PASSES.note_use()


def timing_own_optimizers() -> Any:
    """A context in which the steps of any torch.optim optimizer are on the clock."""
    return register_optimizer_step_post_hook(PASSES.note_optimizer_step)


def slowest_rank(seconds: Tensor) -> tuple[int, float]:
    """From [ranks, parts]: the rank whose own work takes longest, and by what share of the others' median."""
    own_work = (seconds.sum(1) - seconds[:, PARTS.index("communication")]).tolist()
    rank = own_work.index(max(own_work))
    usual = statistics.median(own_work[:rank] + own_work[rank + 1 :])
    return rank, own_work[rank] / usual - 1 if usual else 0.0


class StepTimes:
    """Every rank's times, over the steps of this start."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.nodes: list[str] = []
        self.steps = 0
        self.totals = torch.zeros(world.size, len(PARTS), dtype=torch.float64)

    def add(self, mine: list[float]) -> dict[str, float]:
        """Every rank calls this. Returns what it adds to the step's row of history.jsonl."""
        world = self.world
        seconds = torch.zeros_like(self.totals)
        seconds[world.rank] = torch.tensor(mine)
        if world.size > 1:
            self.nodes = self.nodes or world.gather(node_name())
            world.tick()
            dist.all_reduce(seconds, group=world.control)  # between the CPUs
        self.steps += 1
        self.totals += seconds

        row = {f"system/{part}_seconds": mean for part, mean in zip(PARTS, seconds.mean(0).tolist(), strict=True)}
        if world.size > 1:
            row["system/slowest_rank"], row["system/slowest_rank_lag"] = slowest_rank(seconds)
        return row

    def summary(self) -> dict[str, Any]:
        """For metrics.json: the mean seconds of each part, over steps and ranks."""
        means = (self.totals.mean(0) / max(1, self.steps)).tolist()
        summary: dict[str, Any] = {"seconds": dict(zip(PARTS, means, strict=True))}
        if self.nodes:
            rank, lag = slowest_rank(self.totals)
            summary["slowest"] = {"rank": rank, "node": self.nodes[rank], "lag": lag}
        return summary

    def in_words(self) -> str:
        summary = self.summary()
        whole = sum(summary["seconds"].values())
        shares = ", ".join(f"{part} {seconds / (whole or 1):.0%}" for part, seconds in summary["seconds"].items())
        line = f"a step takes {whole:.3g} s: {shares}"
        if slowest := summary.get("slowest"):
            line += f"; rank {slowest['rank']} on {slowest['node']} is the slowest, by {slowest['lag']:.0%}"
        return line

    def is_due(self) -> bool:
        """The log shows them after 10 steps, after 100, after 1,000 and so on."""
        return self.steps >= 10 and str(self.steps).rstrip("0") == "1"


def costliest_operations(profiler: Any, on_gpu: bool) -> str:
    """A table. Each operation counts its own time, without that of the operations that it calls."""
    kind = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    costs = []
    for event in profiler.key_averages():
        if event.device_type == kind and not event.key.startswith("ProfilerStep"):
            microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            costs.append((microseconds, event.count, event.key))
    whole = sum(microseconds for microseconds, _, _ in costs) or 1
    lines = [f"the costliest operations on rank 0's {'GPU' if on_gpu else 'CPU'}:", "  share        ms   calls"]
    for microseconds, calls, name in sorted(costs, reverse=True)[:COSTLIEST]:
        lines.append(f"{microseconds / whole:7.1%} {microseconds / 1000:9.2f} {calls:7,}  {name[:100]}")
    return "\n".join(lines)


def make_profiler(trace: Path, world: World) -> Any:
    """For steps 3 and 4 of this start."""

    def finish(profiler: Any) -> None:
        profiler.export_chrome_trace(str(trace))
        world.say(costliest_operations(profiler, world.device.type == "cuda"))
        world.say(f"wrote {trace}: open it at ui.perfetto.dev")

    steps = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1)
    return torch.profiler.profile(schedule=steps, on_trace_ready=finish)
