"""Choose the fastest kernels that are right on every rank, and remember the trials."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from harness.attention import ATTENTION, installed_version
from harness.code_scan import probes_gradients
from harness.config import RunConfig, is_free
from harness.errors import UserError
from harness.files import write_json
from harness.fused_block import has_fusable_block
from harness.fused_loss import has_fused_loss
from harness.kernel_choice import impossible, kernels_for_all, meta_model
from harness.kernels import KERNEL_SWITCHES, Kernels, describe_kernels
from harness.memory import cpu_memory, fit_memory, free_memory
from harness.micro_batches import micro_batch_plan
from harness.model import shapes_only
from harness.origins import cache_folder
from harness.ranks import World, capability_of, device_name, node_name
from harness.records import versions
from harness.source import source_digest
from harness.trials import (
    TRIAL_VOCAB,
    EngineClass,
    Trial,
    run_trial,
    trial_config,
    trial_in_this_process,
    whole_step_config,
)

WORTHWHILE = 0.99  # a candidate replaces the best so far if it takes less than this fraction of its time


class TrialMemory:
    """The results of earlier kernel trials, as files in the cache folder.

    A trial that passed is saved twice. Its timing holds for the GPU, the versions and the shapes, so it serves every
    copy of the trainer. Its verdict, whether the kernels were right, holds only for the code that was checked.
    """

    def __init__(
        self, engine_class: EngineClass, cfg: RunConfig, device: torch.device, whole_step: bool = False
    ) -> None:
        self.folder = cache_folder() / "trials"
        model = shapes_only(cfg, cfg.vocab_size or TRIAL_VOCAB, Kernels(), on_gpu=False)
        attention_packages = [kernel.package for kernel in ATTENTION.values() if kernel.package]
        packages = ["triton", *attention_packages]
        matrix_shapes = [p.shape for p in model.parameters() if p.dim() >= 2]
        self.circumstances = [
            device_name(device),
            versions(),
            {package: installed_version(package) for package in packages},
            matrix_shapes,
            cfg.attention_shape(),
            [cfg.seq_len, cfg.total_batch_size, cfg.device_batch_size, cfg.activation_checkpointing],
            whole_step,
        ]
        # A flag may switch code on or off, so it counts as part of the code. Rates and seeds do not.
        switches = {}
        for setting in fields(cfg):
            value = getattr(cfg, setting.name)
            if not is_free(setting):
                switches[setting.name] = value if isinstance(value, str) else bool(value)
        self.code = [source_digest(engine_class, type(cfg)), switches]

    def file(self, kernels: Kernels, this_code: bool) -> Path:
        code = self.code if this_code else None
        key = json.dumps([self.circumstances, kernels.choices(), code])
        digest = hashlib.sha256(key.encode()).hexdigest()
        return self.folder / f"{digest[:24]}.json"

    def read(self, kernels: Kernels, this_code: bool) -> Trial | None:
        try:
            saved = self.file(kernels, this_code).read_bytes()
            return Trial(**json.loads(saved))
        except (OSError, ValueError, TypeError):
            return None

    def recall(self, kernels: Kernels, must_be_checked: bool) -> Trial | None:
        verdict = self.read(kernels, this_code=True)
        timing = self.read(kernels, this_code=False)
        if verdict and timing and not verdict.problem:
            # The shared timing was taken beside those of the other candidates, so it is the one to compare.
            return replace(verdict, seconds=timing.seconds)
        if verdict or must_be_checked:
            return verdict
        return timing

    def note(self, kernels: Kernels, trial: Trial, replace_time: bool) -> None:
        if not trial.is_verdict():
            return
        with contextlib.suppress(OSError):  # a read-only cache only means trying again next time
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self.file(kernels, this_code=True), asdict(trial))
            if trial.problem:
                return
            if replace_time or not self.read(kernels, this_code=False):
                write_json(self.file(kernels, this_code=False), asdict(trial))


class Tuner:
    """All ranks run the search in step, and so reach the same choice."""

    def __init__(self, engine_class: EngineClass, cfg: RunConfig, vocab: int, usual: Kernels, world: World) -> None:
        self.engine_class = engine_class
        self.cfg = cfg
        self.vocab = vocab
        self.usual = usual
        self.world = world
        self.capability = min(world.gather(capability_of(world.device)))
        self.capacity = free_memory(world)
        most_rows, recompute = self.fit_of(usual) or (1, True)  # if nothing fits, take what needs the least memory
        self.trial_cfg = trial_config(cfg, world.size, most_rows, recompute)
        self.step_cfg = whole_step_config(cfg, self.trial_cfg, vocab)
        self.memory = TrialMemory(engine_class, self.trial_cfg, world.device)
        self.step_memory = TrialMemory(engine_class, self.step_cfg, world.device, whole_step=True)
        self.timeout = min(cfg.trial_timeout, 0.8 * world.longest_wait)  # the other ranks are waiting

        # One rank tries each kind of card on each node.
        places = world.gather([node_name(), device_name(world.device)])
        first_rank_here = places.index(places[world.rank])
        self.tries = first_rank_here == world.rank
        self.results: dict[Kernels, Trial] = {}
        self.checked: set[Kernels] = set()  # with this very code
        self.step_results: dict[Kernels, Trial] = {}

    def is_possible(self, kernels: Kernels) -> bool:
        """Whether these kernels can run here. Weight copies must not shrink the micro-batch, unless forced."""
        if impossible(kernels, self.cfg, self.capability):
            return False
        if kernels.weight_copies and not self.usual.weight_copies:
            without_copies = replace(kernels, weight_copies=False)
            return self.plan_of(kernels) == self.plan_of(without_copies)
        return True

    def plan_of(self, kernels: Kernels) -> tuple[tuple[int, int], bool]:
        most, recompute = self.fit_of(kernels) or (1, True)
        return micro_batch_plan(self.cfg, self.world.size, most), recompute

    def fit_of(self, kernels: Kernels) -> tuple[int, bool] | None:
        model = shapes_only(self.cfg, self.vocab, kernels, on_gpu=self.capability > 0)
        capacity = self.capacity or cpu_memory(model, self.world.size)
        return fit_memory(model, self.world.size, capacity)

    def try_here(self, kernels: Kernels, must_be_checked: bool) -> Trial:
        package = ATTENTION[kernels.windows].package
        if package and not installed_version(package):
            return Trial(problem=f"not installed (EXTRAS={kernels.windows} bash setup_env.sh)")
        afresh = self.cfg.tune == "again"
        if not afresh:
            earlier = self.memory.recall(kernels, must_be_checked)
            if earlier:
                return earlier
        trial = run_trial(self.engine_class, self.trial_cfg, kernels, self.world.device, self.timeout)
        self.memory.note(kernels, trial, replace_time=afresh)
        if trial.problem:
            return trial
        return self.memory.recall(kernels, must_be_checked=True) or trial

    def worst_of_all(self, try_here: Callable[[], Trial]) -> Trial:
        """The first failure on any rank, or else the slowest rank's trial. Every rank must call this."""
        mine = asdict(try_here()) if self.tries else None
        trials = [Trial(**found) for found in self.world.gather(mine) if found]
        for trial in trials:
            if trial.problem:
                return trial
        return max(trials, key=lambda trial: trial.seconds or 0)

    def result(self, kernels: Kernels, must_be_checked: bool = False) -> Trial:
        needs_check = must_be_checked and kernels not in self.checked
        if kernels in self.results and not needs_check:
            return self.results[kernels]
        worst = self.worst_of_all(lambda: self.try_here(kernels, must_be_checked))
        if worst.problem or kernels not in self.results:
            self.world.say(f"trial: {describe_kernels(kernels)}: {worst.summary()}")
        self.results[kernels] = worst
        if must_be_checked or self.cfg.tune == "again":
            self.checked.add(kernels)
        return worst

    def check_step_here(self, kernels: Kernels) -> Trial:
        if self.cfg.tune != "again":
            earlier = self.step_memory.read(kernels, this_code=True)
            if earlier:
                return earlier
        device = self.world.device
        if self.nothing_has_run():
            trial = trial_in_this_process(self.engine_class, self.step_cfg, kernels, device, whole_step=True)
            gc.collect()  # frees the trial's engines before the run measures the free memory
        else:
            trial = run_trial(self.engine_class, self.step_cfg, kernels, device, self.timeout, whole_step=True)
            if not trial.is_verdict():  # what it has compiled is kept, and the fp8 head is worth a second try
                trial = run_trial(self.engine_class, self.step_cfg, kernels, device, self.timeout, whole_step=True)
        self.step_memory.note(kernels, trial, replace_time=False)
        return trial

    def step_result(self, kernels: Kernels) -> Trial:
        if kernels not in self.step_results:
            worst = self.worst_of_all(lambda: self.check_step_here(kernels))
            self.step_results[kernels] = worst
            self.world.say(f"check: a whole step in {describe_kernels(kernels)}: {worst.summary()}")
        return self.step_results[kernels]

    def fastest(self, candidates: Iterable[Kernels]) -> Kernels | None:
        """The fastest candidate that passes its trial. Of two with nearly the same time, the earlier is taken."""
        best = None
        best_seconds = math.inf
        for kernels in dict.fromkeys(candidates):  # in order, without repeats
            if not self.is_possible(kernels):
                continue
            trial = self.result(kernels)
            if trial.problem or not trial.seconds:
                continue
            if trial.seconds < WORTHWHILE * best_seconds:
                best = kernels
                best_seconds = trial.seconds
        return best

    def search(self, start: Kernels) -> Kernels | None:
        """A greedy search: it chooses the attention kernel first, then each switch in turn."""
        names = list(ATTENTION) if self.cfg.attention == "auto" else [start.windows]
        shape = self.cfg.attention_shape()
        if not shape.has_windows and not shape.by_document:  # PyTorch's three kernels are then one
            names = [name for name in names if name == start.windows or ATTENTION[name].load]
        best = self.fastest(replace(start, windows=name) for name in names)
        for switch, usually in KERNEL_SWITCHES.items():
            if best and getattr(self.cfg, switch) == "auto":
                settings: list[dict[str, Any]] = [{switch: usually}, {switch: not usually}]
                best = self.fastest([replace(best, **setting) for setting in settings])
        return best

    def best_from(self, start: Kernels) -> Kernels | None:
        """The search may go by the times of another copy of the trainer, but its winner is checked with this one."""
        while best := self.search(start):
            if not self.result(best, must_be_checked=True).problem:
                break
        return best

    def nothing_has_run(self) -> bool:
        """Whether no trial has got as far as a result, as on a GPU that only one process may use."""
        return not any(trial.is_verdict() for trial in self.results.values())

    def simpler_than(self, best: Kernels, start: Kernels) -> Iterator[Kernels]:
        """Fallbacks for `best`: without its fused norms, its switches, or its attention kernel, and last `start`."""
        yield replace(best, fused_norms=start.fused_norms)
        yield replace(start, windows=best.windows)
        differ_in_attention = [kernels for kernels in self.results if replace(kernels, windows=start.windows) == start]
        runner_up = self.fastest(kernels for kernels in differ_in_attention if kernels.windows != best.windows)
        if runner_up:
            yield replace(best, windows=runner_up.windows)
        yield start

    def candidates(self) -> Iterator[Kernels]:
        """What to check on a whole step, the best first. Each gives up something that may have failed the last."""
        usual = self.usual
        start = replace(usual, fp8=False)  # the head has no part in the layers' trials
        has_fp8_head = usual.fp8 and has_fused_loss(shapes_only(self.cfg, self.vocab, usual, on_gpu=True))
        best = self.best_from(start)
        if best:
            yield replace(best, fp8=has_fp8_head)
            yield best
            for layers in self.simpler_than(best, start):
                yield replace(layers, fp8=has_fp8_head)
            yield start

        # An edit may be more than the compiler can follow.
        may_go_uncompiled = usual.compile and self.cfg.compile == "auto" and not self.is_forced()
        if may_go_uncompiled:
            plain = Kernels(usual.precision, notes=usual.notes)
            uncompiled = self.best_from(plain)
            if uncompiled:
                yield uncompiled

        # If no trial could run in a process of its own, check_step_here checks the usual kernels in this one.
        package = ATTENTION[start.windows].package
        if self.nothing_has_run() and (not package or installed_version(package)):
            yield replace(start, fp8=has_fp8_head)
            yield start

    def is_forced(self) -> bool:
        """Whether a flag asks for a particular kernel."""
        cfg = self.cfg
        has_forced_switch = any(getattr(cfg, name) == "on" for name in KERNEL_SWITCHES)
        return cfg.attention != "auto" or cfg.fp8_layers or has_forced_switch

    def first_problem(self) -> str:
        """Why the best candidate that failed was given up."""
        usual = self.results.get(replace(self.usual, fp8=False), Trial())
        trials = [*self.step_results.values(), usual, *self.results.values()]
        return next(trial.problem for trial in trials if trial.problem)

    def given_up_for(self, chosen: Kernels) -> list[str]:
        """In words: what the first candidate that was checked on a whole step has, and the chosen one lacks."""
        first = next(iter(self.step_results))
        words = [word for word in first.switched_on() if word not in chosen.switched_on()]
        if first.windows != chosen.windows:
            words.append(f"{first.windows} attention")
        return words

    def with_notes(self, chosen: Kernels) -> Kernels:
        """Add a note for each fast kernel that the run goes without."""
        notes = []
        fa3_problems = [trial.problem for kernels, trial in self.results.items() if kernels.windows == "fa3"]
        is_hopper = self.capability == 9
        if is_hopper and fa3_problems and all(fa3_problems):
            notes.append(f"not using FlashAttention 3, as the records do, but {chosen.windows}: {fa3_problems[0]}")
        if chosen.compile and self.cfg.fused_sums == "auto" and probes_gradients(type(self.cfg)):
            notes.append("your edit asks autograd for gradients, so it runs without fused sums and fused norms")
        if chosen.fused_sums and self.cfg.fused_norms == "auto" and not has_fusable_block(meta_model(self.cfg)):
            notes.append("the layers run as they are written: fused norms need train_gpt.py's own Block and norm")
        if self.usual.compile and not chosen.compile:
            notes.append(f"not compiling, which is much slower: {self.first_problem()}")
        elif given_up := self.given_up_for(chosen):
            notes.append(f"not using {', '.join(given_up)}, as a whole step failed: {self.first_problem()}")
        return replace(chosen, notes=(*chosen.notes, *notes))

    def choose(self) -> Kernels:
        usual = self.usual
        for kernels in self.candidates():
            if not self.step_result(kernels).problem:
                return self.with_notes(kernels)
        why = self.first_problem()
        if self.is_forced() or self.cfg.compile == "on":
            raise UserError(
                f"the kernels that flags force, {describe_kernels(usual)}, fail their trial: {why}. "
                "Leave those flags out, or take them unchecked with --tune off"
            )
        note = (
            f"no fast kernel agrees with the plain code, so that runs, which is much slower: {why}. "
            "If your edit draws at random even in evaluation, no two kernels can agree: skip the checks with --tune off"
        )
        return Kernels(usual.precision, notes=(*usual.notes, note))

    def records(self) -> list[dict[str, Any]]:
        """Every trial, for metrics.json."""
        trials = {describe_kernels(kernels): trial for kernels, trial in self.results.items()}
        for kernels, trial in self.step_results.items():
            trials[f"a whole step in {describe_kernels(kernels)}"] = trial

        records = []
        for description, trial in trials.items():
            record = {"path": description, **asdict(trial)}
            if not math.isfinite(record["error"] or 0):  # JSON has no NaN
                record["error"] = None
            records.append(record)
        return records


def tunes(cfg: RunConfig, on_gpu: bool) -> bool:
    """Whether to run kernel trials. By default a CPU runs none, so that its runs give the same bits each time."""
    if cfg.tune == "auto":
        return on_gpu
    return cfg.tune in ("on", "again")


def make_tuner(engine_class: EngineClass, cfg: RunConfig, vocab: int, usual: Kernels, world: World) -> Tuner:
    return Tuner(engine_class, cfg, vocab, usual, world)


def tuned_kernels(
    engine_class: EngineClass, cfg: RunConfig, vocab: int, world: World
) -> tuple[Kernels, list[dict[str, Any]]]:
    """The kernels that the run takes, and the trials that led to them."""
    usual = kernels_for_all(cfg, world)
    if not tunes(cfg, world.device.type == "cuda"):
        return usual, []
    world.say("trying the fast kernels; what is found is remembered for this hardware")
    tuner = Tuner(engine_class, cfg, vocab, usual, world)
    return tuner.choose(), tuner.records()
