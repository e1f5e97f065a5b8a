"""Run a recipe under the observer, and gather what its steps asked of the GPU."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import costs, cubins, traces
from .machine import HERE, Card, Machine, StubError

TRAINER = HERE.parents[1] / "train/train_gpt.py"
GIB = 2**30


@dataclass
class StepClass:
    """Steps that ask the same of the GPU, such as those before layers are reused."""

    count: int  # in a whole run
    tokens: int  # in one, over all ranks
    costs: costs.Costs  # of one, on one rank


@dataclass
class Rehearsal:
    card: Card
    ranks: int
    log: str
    observed: dict[str, Any]  # as observer.py wrote it
    steps: list[list[traces.Call]]
    cubins: list[cubins.Cubin]  # with the names of the kernels that it launched

    def step_classes(self) -> dict[str, StepClass]:
        classes = {}
        for name, count in self.observed["steps_by_class"].items():
            its = [index for index, step in enumerate(self.observed["steps"]) if step["cost_class"] == name]
            if not its:
                raise StubError(f"no rehearsed step had {name}: add `-- --max-train-steps N`, with more steps")
            mean = costs.mean_of([costs.costs_of(self.steps[index]) for index in its])
            classes[name] = StepClass(count, self.observed["steps"][its[0]]["tokens"], mean)
        return classes

    def step_seconds(self, steps: StepClass) -> float:
        return costs.step_seconds(steps.costs, self.observed["parameters"], self.ranks)

    def estimate(self) -> dict[str, float]:
        """For a whole run on H100s. The rate is one GPU's."""
        classes = self.step_classes().values()
        seconds = sum(steps.count * self.step_seconds(steps) for steps in classes)
        tokens = sum(steps.count * steps.tokens for steps in classes)
        return {"estimated_tokens_per_second": tokens / seconds / self.ranks, "estimated_minutes": seconds / 60}

    def counts(self) -> dict[str, Any]:
        observed = self.observed
        new_graphs = sum(step["new_graphs"] for step in observed["steps"])
        return {
            "graph_breaks": observed["graph_breaks"],
            "compilations_on_the_clock": new_graphs + sum(traces.count(step, "load") for step in self.steps),
            "garbage_collections_on_the_clock": sum(step["garbage_collections"] for step in observed["steps"]),
            "host_syncs_per_step": max(traces.count(step, "sync") for step in self.steps),
            "peak_gib": observed["peak_bytes"] / GIB,
            "reserved_gib": observed["reserved_bytes"] / GIB,
            "trainer_estimate_gib": observed["estimated_bytes"] / GIB,
            "most_shared_bytes": max((cubin.shared_bytes for cubin in self.cubins), default=0),
        }

    def faults(self) -> list[str]:
        """What would cost time or memory on a real GPU."""
        counts = self.counts()
        syncs = 2 if self.observed["kernels"]["precision"] == "fp16" else 1  # fp16 also looks for an overflow
        limits = {
            "graph_breaks": 0,
            "compilations_on_the_clock": 0,
            "garbage_collections_on_the_clock": 0,
            "host_syncs_per_step": syncs,
            "reserved_gib": counts["trainer_estimate_gib"],
            "most_shared_bytes": self.card.shared_bytes,
        }
        return [f"{name} is {counts[name]:g}, over {most:g}" for name, most in limits.items() if counts[name] > most]


def write_bundle(path: Path, trainer: Path, flags: Sequence[str]) -> Path:
    """The file that a job would run. A recipe in cycles is for the chain's program."""
    from bundler.files import BundleError
    from bundler.making import make_bundle, standing_of
    from harness.errors import UserError  # only now, as the harness imports torch
    from harness.recipes import recipe_files, recipe_named_in

    try:
        if standing_of(trainer)["older_format"]:
            raise StubError(f"{trainer} is a copy from before the harness: make its edit in a copy of today's trainer")
        has_cycles = any("cycle_epochs" in recipe.values for recipe in recipe_files(recipe_named_in(flags) or "tiny"))
        path.write_text(make_bundle(trainer, "chain" if has_cycles else "", place=str(trainer.absolute())), "utf-8")
    except (BundleError, UserError) as error:
        raise StubError(str(error)) from None
    return path


def rehearse(machine: Machine, card: Card, flags: Sequence[str], ranks: int = 8, trainer: Path = TRAINER) -> Rehearsal:
    """Raises StubError, with the end of the log, if the run fails."""
    with tempfile.TemporaryDirectory(prefix="rehearsal-") as name:
        folder = Path(name)
        env = os.environ | machine.variables(card, os.environ["PATH"])
        env |= {
            "WORLD_SIZE": str(ranks),
            "STUB_TRACES": name,
            "STUB_MOST_FILLED": str(2**16),
            "SLOWRUN_CACHE_DIR": name,  # the trials' verdicts are made up, so keep none
        }
        bundle = write_bundle(folder / "trainer.py", trainer, flags)
        command: list[str | Path] = [machine.python, "-P", HERE / "observer.py", folder, bundle, *flags]
        process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        log, _ = process.communicate()
        if process.returncode:
            raise StubError(f"the rehearsed run failed, with code {process.returncode}:\n{log[-6000:].rstrip()}")
        calls = traces.read(folder / f"0.{process.pid}.trace")
        observed = json.loads((folder / "observed.json").read_text())
    launched = {call[1] for call in calls if call[0] == "kernel"}
    return Rehearsal(card, ranks, log, observed, traces.steps_of(calls), cubins.compiled_for(machine, card, launched))
