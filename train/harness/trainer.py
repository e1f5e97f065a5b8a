"""All of a training run that decides no number: starting, clocks, scoring, saving and reporting."""

from __future__ import annotations

import contextlib
import copy
import gc
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from harness.announcements import announce_result, introduce
from harness.batches import Loader, ValidationRows, prefetched
from harness.checkpoints import NotSaved
from harness.code_scan import outside_inputs
from harness.config import RunConfig, model_settings
from harness.divergence import report_of_checkpoint, report_of_step
from harness.engine import evaluate
from harness.errors import UserError
from harness.files import read_json, write_tensors
from harness.final_weights import BestEpoch, FinalWeights, Validation
from harness.fixed_weights import with_validation
from harness.fork_code import has_changed_since, helper_digests
from harness.fork_start import begin_fork, skip_missed_members
from harness.forks import is_still_finished, last_change
from harness.fused_loss import has_fused_loss
from harness.helpers import outside_helpers, refuse_changed_inputs
from harness.kept_checkpoints import steps_to_keep
from harness.kernels import Kernels
from harness.ledger import LEDGER
from harness.micro_batches import micro_batch_plan
from harness.model import saved_phase
from harness.older_formats import present_checkpoint
from harness.origins import is_unedited
from harness.outputs import claim_outputs, snapshot_folder, write_results
from harness.parameters import copy_weights, count_parameters, misfit, named_state, saved_buffers
from harness.ranks import World, device_name
from harness.records import FIRST_STEPS, Progress, matrix_rate, telemetry
from harness.resumable import Resumable
from harness.saving import Staging, restore_state, state_misfit
from harness.self_check.real_run import RunChecks
from harness.timing import PASSES, StepTimes, make_profiler, note_use_of_model, timing_own_optimizers
from harness.tracks import is_scored_as_the_records, track_result
from harness.tuner import tuned_kernels
from harness.validation import refuse_condemned, refuse_stale_result, score_rows, validate_extra_sets

SAMPLED_LOSSES = "validations/sampled_losses"  # in a checkpoint


def add_once(seen: list[Any], item: Any) -> None:
    if item not in seen:
        seen.append(item)


class BaseTrainer(Resumable):
    """A trainer's Trainer extends this, names its three classes, and defines `loop` and `finish`."""

    config_class: type[RunConfig]
    schedule_class: Any
    engine_class: Any
    checks_validations = False  # even with --no-self-check, as the self-check's own small runs do

    def __init__(self, cfg: Any, world: World) -> None:
        super().__init__(cfg, world)
        self.is_edited = not is_unedited(self.source)
        self.progress = Progress()
        self.kept: dict[str, Tensor] = {}  # tensors beside the model's and optimizer's that checkpoints must hold
        self.best = BestEpoch(world)
        self.sampled_losses: Tensor | None = torch.empty(0)  # of each validation; see with_validation
        self.staging = Staging()
        self.forked_from: list[dict[str, Any]] = []  # its parent, then that one's, and so on
        self.helper_digests = helper_digests(self.source) if world.writes else {}  # for later starts to compare
        self.outside_helpers: dict[str, str] = {}
        if world.writes and self.is_edited:
            self.outside_helpers = outside_helpers(self.source, outside_inputs(type(self), cfg), self.folder.absolute())
        self.untouched_data = copy.copy(self.data)  # an edit may give the trainer's own other validation tokens
        self.replaces_edited_code = False  # whether the checkpoint that it resumed from is of another edit
        self.starts_average_anew = False  # whether a fork has left its parent's behind
        self.step_times = StepTimes(world)
        self.profiler: Any = None
        self.checks: RunChecks | None = None  # on an edit
        self.pace = 0.0  # a running mean of the seconds per step
        self.counted_until = time.monotonic()  # for device_seconds

    def loop(self) -> None:
        """Train until progress.finished_by is set, or until `poll` says to stop."""
        raise NotImplementedError

    def finish(self) -> None:
        """Score the final weights, and call `complete`."""
        raise NotImplementedError

    def run(self) -> None:
        if self.world.rank == 0:
            claim_outputs(self.cfg)
        PASSES.take_all()  # of anything that this process did before
        with timing_own_optimizers() if self.is_edited else contextlib.nullcontext():
            super().run()

    def is_done(self) -> bool:
        """A run is taken up again to rebuild damaged results, or if the limit that finished it has changed."""
        metrics = self.saved_metrics()
        limit = metrics.get("finished_by")
        before = read_json(self.folder / "config.json").get("config", {})
        new_limit = limit in before and before[limit] != getattr(self.cfg, str(limit))
        if super().is_done() and not new_limit:
            return True
        had_finished = metrics.get("status") == "completed" or (self.folder / "model.safetensors").exists()
        if had_finished and not self.checkpoints.whole():
            raise UserError(f"{self.folder} has finished, and has no checkpoint left: INIT_FROM takes its weights")
        return False

    def reconsider_finishing(self) -> None:
        """Go on if the limit that finished the run is no longer reached."""
        progress = self.progress
        if not progress.finished_by or progress.step >= self.schedule.steps:
            return
        if progress.finished_by == "patience":
            reached = self.out_of_patience()
        else:
            reached = is_still_finished(self.cfg, asdict(progress))
        if not self.world.tell(reached):
            progress.finished_by = ""

    def work(self) -> None:
        is_checked = self.cfg.self_check and self.is_edited
        if is_checked or self.checks_validations:
            self.checks = RunChecks(self, is_real=is_checked)
        if self.checks:
            self.checks.check_model()
        self.set_up()
        if self.checks:
            self.checks.after_set_up()
        self.checkpoints.to_keep = steps_to_keep(self.cfg, self.schedule)
        self.forked_from = begin_fork(self)
        empty_averages = {name: x.clone() for name, x in self.kept.items() if self.is_by_target(x)}
        self.resume()
        self.reconsider_finishing()
        has_steps_left = not self.progress.finished_by
        if not has_steps_left:
            refuse_condemned(self)
        if self.replaces_edited_code and has_steps_left:
            self.set_earlier_losses_aside()
        if self.starts_average_anew:
            self.restart_average(empty_averages)
        del empty_averages  # they take memory on the device
        if self.forked_from or self.progress.replaced_at:
            skip_missed_members(self)
        if self.world.writes:
            self.checkpoints.keep_passed(self.progress.step)
        if has_steps_left or self.replaces_edited_code:
            self.note_circumstances()
        self.open_record(self.progress.step)
        if self.replaces_edited_code and not has_steps_left:
            refuse_stale_result(self)
            if not self.is_edited:  # the edit is undone, but the averages and the best epoch are still its own
                self.checks = RunChecks(self, is_real=False)
        try:
            with self.profiling(), LEDGER.opened():
                self.loop()
            PASSES.expect_no_step()
            self.checkpoints.busy(wait=True)
        except NotSaved as error:
            raise report_of_checkpoint(self, error) from None
        if self.progress.finished_by:
            if self.checks:
                self.checks.check_trained_weights()
            self.finish()
        else:
            self.stopped(self.progress.step)

    # Starting

    def set_earlier_losses_aside(self) -> None:
        """The new code may be the fix of a fault that made them too low."""
        self.progress.replaced_at = self.progress.step
        self.starts_average_anew = True
        self.best = BestEpoch(self.world)
        self.world.say("note: the code has changed, so only validations from here on count for the result")

    def is_by_target(self, x: Tensor) -> bool:
        """Whether a kept tensor has a value for each validation target, as a sum of probabilities has."""
        return x.shape[-2:] == (len(self.val_rows), self.cfg.seq_len)

    def restart_average(self, empty: dict[str, Tensor]) -> None:
        self.progress.averaged = 0
        self.sampled_losses = torch.empty(0)
        for name, x in empty.items():
            self.kept[name].copy_(x)

    def make_loader(self) -> Loader:
        return Loader(self.cfg, self.data)

    def make_engine(self, kernels: Kernels) -> Any:
        return self.engine_class(self.cfg, self.data.vocab, kernels, self.world)

    def set_up(self) -> None:
        cfg = self.cfg
        with PASSES.off_the_clock():
            kernels, self.trials = tuned_kernels(self.engine_class, cfg, self.data.vocab, self.world)
        self.loader = self.make_loader()
        self.engine = self.make_engine(kernels)
        self.model = self.engine.model
        self.model.bos = self.data.bos
        if self.is_edited:  # it may train, or prepare a step, without the engine
            self.model.register_forward_pre_hook(note_use_of_model)
        self.optimizer = self.engine.optimizer
        self.schedule = self.schedule_class(cfg, self.loader.per_epoch, count_parameters(self.model))
        self.loader.mix.follow(self.schedule)
        self.val_rows = ValidationRows(cfg, self.data)
        self.extra_val_rows = [ValidationRows(cfg, extra) for extra in self.data.extra]
        self.token_bytes = self.data.token_bytes()
        self.peak = 1e12 * cfg.peak_tflops or matrix_rate(self.world.device, self.model.dtype)
        introduce(self)

    def kernels_in_use(self) -> Kernels:
        """An edit may turn some off, even in the middle of a run."""
        kernels = self.model.kernels
        has_copies = bool(self.engine.weight_copies.places)
        return replace(kernels, fp8=kernels.fp8 and has_fused_loss(self.model), weight_copies=has_copies)

    def note_circumstances(self) -> None:
        """A run may be resumed on other hardware or with other code. Its record lists all that it has had."""
        progress = self.progress
        if progress.trainers and progress.trainers[-1] != self.digest:
            self.world.say("warning: the trainer has changed since the last checkpoint, and the run goes on with it")
        add_once(progress.hardware, [device_name(self.world.device), self.world.size])
        add_once(progress.trainers, self.digest)
        progress.is_edited = self.is_edited
        add_once(progress.mg_groups, self.cfg.count_groups(self.cfg.batch_rows, self.world.size))

    def my_batch(self, step: int) -> Tensor:
        """This rank's rows of a step, [rows, T + 1]."""
        positions = self.schedule.rows(step)
        mine = self.engine.my_rows(len(positions), self.schedule.at(step))
        return self.loader.rows(positions[row] for row in mine)

    def begin(self) -> Iterator[Tensor]:
        """Do what comes before the first step, off the training clock. Returns this rank's rows for each step."""
        world = self.world
        progress = self.progress
        self.counted_until = time.monotonic()
        progress.train_seconds += PASSES.take_all()  # an edit's first stage
        steps = range(progress.step, self.schedule.steps)
        batches = prefetched(map(self.my_batch, steps))
        compiles = self.model.kernels.compile
        # Even uncompiled, a GPU's first calls build attention kernels and copy rotary tables.
        if (compiles or world.device.type == "cuda") and not progress.finished_by:
            world.say("compiling" if compiles else "warming up")
            self.engine.warm_up(self.schedule, steps)
            # The compiler leaves millions of objects. Frozen, they are not searched again by each full collection.
            gc.collect()
            gc.freeze()
        if progress.initial_val_loss is None:  # a few rows will do: an untrained model scores them all alike
            losses, _ = self.score(8)
            progress.initial_val_loss = losses.mean().item()
        self.report("running")
        if self.checks:
            batches = self.checks.watched(batches)
        PASSES.take_all()  # warming up is no training
        if self.is_edited:
            PASSES.expect_step()
        return self.engine.stopwatch.timing(batches)

    # Stepping and scoring

    @contextlib.contextmanager
    def profiling(self) -> Iterator[None]:
        if not self.cfg.profile or self.world.rank:
            yield
            return
        with make_profiler(self.folder / "trace.json", self.world) as self.profiler:
            yield

    def time_step(self, seconds: float, tokens: int, row: dict[str, Any]) -> dict[str, float]:
        """Put a step on the clocks, and print it. Returns what that adds to its row of history.jsonl."""
        progress = self.progress
        steps = self.schedule.steps
        seconds += PASSES.take_outside(seconds)
        tokens = self.engine.tokens_trained(planned=tokens)
        now = time.monotonic()
        add_once(progress.micro_batches, micro_batch_plan(self.cfg, self.world.size, self.engine.micro)[0])
        add_once(progress.paths, self.kernels_in_use().choices() | {"fused_loss": has_fused_loss(self.model)})
        progress.tokens_seen += tokens
        progress.train_seconds += seconds
        if progress.step <= FIRST_STEPS:
            progress.first_steps_seconds += seconds
        progress.device_seconds += (now - self.counted_until) * self.world.size
        self.counted_until = now
        self.pace = 0.9 * self.pace + 0.1 * seconds if self.pace else seconds
        self.world.patience = max(self.cfg.hang_timeout, 5 * self.pace)

        speed = tokens / seconds
        left = round(self.pace * (steps - progress.step))
        _, executed_flops = self.schedule.flops(self.model, progress.step - 1)
        if progress.flops is not None:
            progress.flops += tokens * executed_flops
        mfu = speed * executed_flops / (self.peak * self.world.size)
        self.world.say(
            f"step {progress.step}/{steps} ({progress.step / steps:.0%})  "
            f"loss {row['train/loss']:.4f}  lr {row['train/lr']:.3g}  grad norm {row['train/grad_norm']:.3g}  "
            f"{speed:,.0f} tokens/s  MFU {mfu:.1%}  ETA {timedelta(seconds=left)}"
        )
        parts = self.step_times.add(self.engine.stopwatch.seconds())
        progress.step_time = self.step_times.summary()
        if self.step_times.is_due():
            self.world.say(self.step_times.in_words())
        if self.profiler:
            self.profiler.step()
        rates = {"train/tokens_per_second": speed, "train/mfu": mfu, "train/eta_seconds": left}
        return rates | parts | telemetry(self.world.device)

    def out_of_time(self) -> bool:
        """Whether another step might overrun --time-budget."""
        return 0 < 60 * self.cfg.time_budget < self.progress.train_seconds + 1.2 * self.pace

    def own_validations(self) -> list[list[float]]:
        """Each step and loss, less those from before a fork or an edit changed something: they would hide harm."""
        first = max(last_change(self.forked_from), self.progress.replaced_at)
        return [[step, loss] for step, loss in self.progress.validations if step > first]

    def out_of_patience(self) -> bool:
        """Whether --patience epochs have passed since the best validation."""
        best_step, _ = min(self.own_validations(), key=lambda pair: pair[1], default=[self.progress.step, 0])
        since = self.progress.step - best_step
        steps_per_epoch = self.schedule.steps // self.schedule.epochs
        return self.cfg.patience >= 0 and since > 0 and since >= self.cfg.patience * steps_per_epoch

    def write_row(self, row: dict[str, Any]) -> None:
        """The step's row of history.jsonl, with all that `log` and `add_loss` were given during it."""
        logged = LEDGER.take_means(self.world)
        if self.checks:
            self.checks.check_row(row)
        if "val/loss" in row:
            row = row | validate_extra_sets(self)
        if taken := row.keys() & logged.keys():
            raise UserError(f"log({min(taken)!r}, ...) would replace a figure of the trainer's: choose another name")
        self.record.log(row | logged)
        if self.is_edited:
            PASSES.expect_step()

    def finite(self, value: float, what: str) -> float:
        """Every rank calls this, with the same value."""
        if not math.isfinite(value):
            raise report_of_step(self, what)
        return value

    def last_phase(self) -> Any:
        """The phase that the present weights were last trained in. They are scored and saved with it."""
        return self.schedule.at(max(0, self.progress.step - 1))

    def score(self, count: int | None = None) -> tuple[Tensor, float | None]:
        """The loss of each validation target, and bits per byte. `count` takes only the first rows.

        The losses are [rows, T], or for conversations a flat list of those of the assistant's tokens.
        """
        if self.checks:
            self.checks.refuse_learning()
        losses, bits_per_byte = score_rows(self, self.val_rows, count)
        if count is not None or (self.checks and not self.checks.has_own_rows()):
            return losses, bits_per_byte
        if self.checks:
            self.checks.note_validation(losses, bits_per_byte)
        self.sampled_losses = with_validation(self.sampled_losses, losses)  # an unedited run's fork may be edited
        return losses, bits_per_byte

    def mixture_loss(self, probabilities: Tensor) -> float:
        """The score of a mixture of validations, from its probability of each target that `score` gives a loss for."""
        loss = -probabilities.double().log().mean().item()
        if self.checks:
            self.checks.check_mixture(probabilities, loss)
        return loss

    def keep_if_best(self, loss: float, bits_per_byte: float | None, kind: int = 0) -> None:
        """Call this after each validation. A model of another `kind` than the best one replaces it in any case."""
        step = self.progress.step
        self.best.consider(Validation(step, loss, bits_per_byte, self.scored_with(step), kind), self.model)

    def scored_with(self, step: int) -> dict[str, Any]:
        """How this code runs the weights from after that step. The trainer may be edited before the run ends."""
        about = self.about()
        if step != self.progress.step:
            about["phase"] = saved_phase(self.schedule.at(step - 1))
        return {key: about[key] for key in ("phase", "config", "buffers", "trainer_sha256")}

    def take_over_best_epoch(self, digest: str) -> None:
        """From the edited trainer with that digest. Only the code that ends a run checks the weights that it saves."""
        best = self.best.validation
        if best and best.scored_with["trainer_sha256"] == digest != self.digest:
            self.best.validation = replace(best, scored_with=self.scored_with(best.step))

    def score_held_out(self) -> Tensor:
        """The loss of each target in the rows that the config holds out of training."""
        world = self.world
        count = self.cfg.held_out_rows()
        mine = self.loader.plain_rows(self.data.held, range(world.rank, count, world.size))
        return evaluate(self.model, world, mine, count, self.last_phase(), self.engine.micro)

    # Saving and resuming

    def replicated(self) -> dict[str, Tensor]:
        """What every rank holds whole."""
        return named_state(self.model) | {f"kept/{key}": x for key, x in self.kept.items()}

    def about(self) -> dict[str, Any]:
        """What a file of weights needs to be run on its own."""
        return {
            "config": model_settings(self.cfg),
            "phase": saved_phase(self.last_phase()),
            "precision": self.model.kernels.precision,
            "tokenizer": self.data.tokenizer,
            "vocab": self.data.vocab,
            "bos": self.data.bos,
            "special_tokens": self.data.special_tokens,
            "content": self.data.content,
            "buffers": list(saved_buffers(self.model)),
            "trainer_sha256": self.digest,
            "outside_helpers": self.outside_helpers,
            "forked_from": self.forked_from,
        }

    @PASSES.off_the_clock()
    def save(self) -> None:
        """Copy the state to the host, and leave the disk to a thread."""
        self.checkpoints.busy(wait=True)
        self.staging.gather(self.optimizer, self.replicated())
        loader_state = self.loader.state(self.schedule.rows(self.progress.step).start)
        if self.world.writes:
            counters = [self.progress.step, self.engine.loss_scale, self.engine.clean_steps]
            about = self.about() | {"progress": asdict(self.progress), "counters": counters, "best": self.best.about()}
            about["helpers"] = self.helper_digests
            about["loader"] = loader_state
            about["own_steps"] = dict(self.optimizer.own_steps)
            tensors = self.staging.tensors | self.best.for_a_checkpoint()
            if self.sampled_losses is not None:
                tensors[SAMPLED_LOSSES] = self.sampled_losses
            self.checkpoints.later(self.record.sync)
            self.checkpoints.later(self.checkpoints.write, self.progress.step, tensors, about)
        self.report("running")

    def save_patiently(self, last: bool) -> None:
        """A save may wait for the disk, and after the last one the run does, so the watchdog allows more."""
        if self.checks:
            self.checks.refuse_learning()
        usual = self.world.patience
        self.world.patience = self.world.longest_wait
        self.save()
        if not last:
            self.world.patience = usual

    def resume(self) -> None:
        world = self.world
        latest = self.checkpoints.latest() if world.rank == 0 else None
        tensors, about = latest or ({}, {})
        about = world.tell(about)
        if not about:
            return
        refuse_changed_inputs(about.get("outside_helpers", {}))
        problem = ""
        if tensors:
            tensors = present_checkpoint(tensors, about, self.optimizer.banks)
            problem = misfit(self.replicated(), tensors) or state_misfit(self.optimizer, tensors)
        if problem := world.tell(problem):
            raise UserError(
                f"the checkpoint in {self.folder} is of another model ({problem}): "
                f"resume it with its own trainer.py, or start a new run"
            )
        restore_state(self.optimizer, self.replicated(), tensors)
        self.optimizer.own_steps = about.get("own_steps", {})
        self.best.restore(about.get("best"), tensors, self.model)
        self.sampled_losses = world.tell_tensor(tensors.get(SAMPLED_LOSSES))

        position = self.schedule.rows(about["progress"]["step"]).start
        if_older = {"flops": None, "tokens_seen": position * self.cfg.seq_len}
        self.progress = Progress(**if_older | about["progress"])
        self.starts_average_anew = about.get("starts_average_anew", False)
        self.replaces_edited_code = self.progress.is_edited and self.has_other_code_than(about)
        if self.progress.is_edited:
            self.take_over_best_epoch(about["trainer_sha256"])
        self.loader.restore(about.get("loader", {}), position)
        _, loss_scale, clean_steps = about["counters"]
        if self.model.kernels.precision == about["precision"]:
            self.engine.loss_scale = loss_scale
            self.engine.clean_steps = clean_steps
        world.say(f"resumed from step {self.progress.step}")

    def has_other_code_than(self, about: dict[str, Any]) -> bool:
        """Than that which wrote a checkpoint. A fork's lineage says so for the one that it starts from."""
        if self.forked_from and self.forked_from[0]["step"] == self.progress.step:
            return False
        return self.world.tell(self.world.rank == 0 and has_changed_since(self.folder, about, self.source))

    def snapshot(self, name: str = "") -> None:
        """Keep the present weights in bf16. Without a name, they are those that were just validated."""
        if not self.world.writes:
            return
        snapshot_folder(self.cfg).mkdir(parents=True, exist_ok=True)
        about = self.about()
        if not name:
            name = f"step_{self.progress.step:09d}"
            about["val_loss"] = self.progress.validations[-1][1]
        path = snapshot_folder(self.cfg) / f"{name}.safetensors"
        self.checkpoints.later(write_tensors, path, copy_weights(self.model, torch.bfloat16), about)

    # Reporting

    def host_weights(self) -> dict[str, Tensor]:
        return copy_weights(self.model) if self.world.writes else {}

    def has_official_rows(self) -> bool:
        """Whether it is trained and scored on Slowrun's files, cut as the leaderboard's runs cut them."""
        is_cut_alike = self.cfg.packing == "contiguous" and is_scored_as_the_records(self.cfg)
        return self.data.facts["official"] and is_cut_alike and not self.data.extra

    def complete(self, scores: dict[str, float], best: FinalWeights, **more: Any) -> None:
        """Write the final weights and metrics, and say how the run stands against its track."""
        progress = self.progress
        progress.train_seconds += PASSES.take_all()  # since the last step
        about = self.about() | (best.scored_with or {})
        if self.checks:
            self.checks.check_result(scores, best, about)
        self.checkpoints.busy(wait=True)
        self.world.tick(meeting=False)
        checksum = ""
        if self.world.writes:
            path = self.folder / "model.safetensors"
            checksum = self.checkpoints.making_room(write_tensors, path, best.tensors, about)
        track = track_result(self.cfg.track, self.has_official_rows(), progress.hardware, progress.train_seconds)
        self.report(
            "completed",
            val_loss=scores[best.name],
            best_val_loss=min(scores.values()),
            bits_per_byte=best.bits_per_byte,
            scores=scores,
            saved_weights=best.name,
            saved_step=best.step or progress.step,
            weights_checksum=checksum,
            track=track,
            **more,
        )
        announce_result(self, scores, best.name, track)
        if self.world.rank == 0:
            write_results(self.cfg, self.record.metrics)

    def report(self, status: str, **more: Any) -> None:
        """Write metrics.json."""
        progress = self.progress
        losses = [loss for _, loss in progress.validations]
        metrics = {
            "status": status,
            "parameter_count": count_parameters(self.model),
            "steps_completed": progress.step,
            "steps_planned": self.schedule.steps,
            "val_loss": losses[-1] if losses else None,
            "best_val_loss": min((loss for _, loss in self.own_validations()), default=None),
            "trials": self.trials,
            "outside_helpers": self.outside_helpers,
            "forked_from": self.forked_from,
            "micro_batch": micro_batch_plan(self.cfg, self.world.size, self.engine.micro)[0],
        }
        internal = ("step", "ema_mass", "averaged", "is_edited")
        shown = {key: value for key, value in asdict(progress).items() if key not in internal}
        self.record.update(**metrics | shown | more)
