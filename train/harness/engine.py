"""All of a step that decides no number: micro-batches that fit, sums over the ranks, and retries."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from harness.code_scan import is_never_read
from harness.config import RunConfig, flag, model_settings
from harness.errors import DoesNotFit, UserError, is_out_of_memory
from harness.fused_loss import has_fused_loss
from harness.hooks import HOOK_OPTIONS, HOOK_TABLES, without_new_hooks
from harness.kernels import Kernels
from harness.ledger import LEDGER
from harness.memory import cpu_memory, fit_memory, free_memory, plastic_parameters
from harness.micro_batches import micro_batch_rows
from harness.model import Model, build_model
from harness.optimizer import Optimizer
from harness.parameters import named_state, saved_buffers, tied_parameters
from harness.ranks import World
from harness.rules import assign_rules
from harness.sizes import round_up
from harness.timing import PASSES
from harness.weight_copies import WeightCopies

LARGEST_LOSS_SCALE = 2.0**24
MOST_WARM_UPS = 16  # an edit's Phase may have a whole number that changes with every step


def seed_draws(*place: int) -> np.random.Generator:
    """Seed dropout, and return a generator for other draws. Both follow from the step, so no state needs saving."""
    rng = np.random.default_rng(place)
    seed = int(rng.integers(2**62))
    # torch.manual_seed would format a traceback for each kind of device that is not in use, in every micro-batch.
    torch.default_generator.manual_seed(seed)
    torch.mps.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    return rng


def parameters_behind(objective: Tensor) -> set[int]:
    """The ids of the parameters that a backward pass from here will reach."""
    found = set()
    seen = set()
    waiting: list[Any] = [objective.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):  # autograd's AccumulateGrad, the node of a leaf tensor
            found.add(id(node.variable))
        waiting += [following for following, _ in node.next_functions]
    return found


@contextlib.contextmanager
def switches_restored(engine: BaseEngine) -> Iterator[None]:
    """An edit's pass at a late step may turn dropout off, replace a mask or freeze a weight, for all steps after it."""
    model = engine.model
    # Each table of attributes, with those that stay: what running out of memory has changed, and the harness's own.
    tables = [(vars(engine), engine.own_attributes), (vars(engine.cfg), set())]
    for module in model.modules():
        tables.append((vars(module), {"recompute", "spares_on_host"}))
        tables += [(getattr(module, name), set()) for name in ("_buffers", *HOOK_TABLES, *HOOK_OPTIONS)]
    copies = [dict(table) for table, _ in tables]
    trainable = {p: p.requires_grad for p in model.parameters()}
    yield
    for (table, staying), before in zip(tables, copies, strict=True):
        for name in (table.keys() | before.keys()) - staying:
            if name in before:
                table[name] = before[name]
            else:
                del table[name]
    for p, was_trainable in trainable.items():
        p.requires_grad_(was_trainable)


def group_notes(cfg: RunConfig, ranks: int) -> list[str]:
    """How the meta-gradient step on these ranks departs from the recipe's, and what it costs."""
    usual = cfg.usual_groups()
    if not usual:
        return []
    groups = cfg.count_groups(cfg.batch_rows, ranks)
    notes = []
    if not groups:
        return ["the meta-gradient step is off: it needs two rows in a step, and this one has one"]
    if groups > usual:
        notes.append(
            f"the meta-gradient step forms {groups} groups, not {usual}, as there are {ranks} ranks: "
            f"give --mg-groups {groups} to runs on fewer that you compare with this one"
        )
    elif groups < usual:
        notes.append(
            f"the meta-gradient step forms {groups} groups, not {usual}: "
            f"each needs two of the step's {cfg.batch_rows} rows"
        )
    if groups % ranks:
        idle = 1 - groups / round_up(groups, ranks)
        notes.append(f"{groups} groups do not divide among {ranks} ranks, which will idle {idle:.0%} of the time")
    return notes


def model_notes(model: Model, ranks: int) -> list[str]:
    """What a user should know of how this model is trained."""
    rules, notes = assign_rules(model)
    cfg = model.cfg
    for name in sorted(cfg.given & model_settings(cfg).keys()):
        if is_never_read(name, type(model), type(cfg)):
            raise UserError(f"{flag(name)} would do nothing, as this trainer never reads cfg.{name}: leave it out")
    if cfg.count_groups(cfg.batch_rows, 1) and not plastic_parameters(model, rules):
        raise UserError(
            "the meta-gradient step finds no matrix to move in this model: "
            "name them in GPT.is_plastic, or use --mg-plastic matrix_all or --mg-every 0"
        )
    if not has_fused_loss(model):
        notes.append("the loss is edited, so it runs as it is written: not as the fused kernel, and not in fp8")
    if model.spares_on_host and cfg.count_groups(cfg.batch_rows, ranks):
        notes.append("the meta-gradient step's copies of the weights fit only in host memory, which is much slower")
    return notes + group_notes(cfg, ranks)


def kind_of_phase(phase: Any) -> tuple[Any, ...]:
    """Phases of one kind run the same graphs. A rate counts only by whether it is 0."""
    kind = []
    for name, value in phase._asdict().items():
        if name == "step":
            continue
        is_rate = isinstance(value, float | tuple)
        kind.append(bool(value) if is_rate else value)
    return tuple(kind)


class BaseEngine:
    """A model and its optimizer on one rank. A trainer's Engine extends this, and defines `backward` and `step`."""

    def __init__(self, cfg: Any, vocab: int, kernels: Kernels, world: World) -> None:
        self.cfg = cfg
        self.world = world
        memory = free_memory(world)
        torch.manual_seed(cfg.seed)
        self.model = build_model(cfg, vocab, kernels, world.device)
        self.load_weights(self.model)
        fit = fit_memory(self.model, world.size, memory or cpu_memory(self.model, world.size))
        self.micro, self.model.recompute = fit or (1, True)  # the most rows in a micro-batch

        self.optimizer = Optimizer(self.model, world)
        # The optimizer has given every rank the same trained weights. This does so for the rest.
        for x in named_state(self.model).values():
            if not x.requires_grad:
                world.share(x)
        plastic = plastic_parameters(self.model, self.optimizer.rules)
        self.plastic: list[tuple[Any, Tensor]] = []  # each such parameter, with a spare tensor of its shape
        spares_device = "cpu" if self.model.spares_on_host else None
        for p in plastic.values():
            spare = torch.empty_like(p, device=spares_device)
            self.plastic.append((p, spare))
        # An edit that reads the gradients may move the weights along them, as SAM does, by less than bf16's steps.
        if kernels.precision == "bf16" and not self.optimizer.shows_gradients:
            # A plastic matrix moves by less than bf16's steps, so rounding it first would undo most of the move.
            kept_exact = [*plastic.values(), *tied_parameters(self.model)]
            self.optimizer.round_transfers(exact={id(p) for p in kept_exact})
        self.weight_copies = WeightCopies(self.model, self.optimizer)
        self.loss_scale = LARGEST_LOSS_SCALE if kernels.precision == "fp16" else 1.0
        self.clean_steps = 0  # since the loss scale last overflowed
        self.stopwatch = self.optimizer.stopwatch
        self.last_step: tuple[Any, ...] = ()  # its arguments, so that one that is not finite can be looked into
        # For conversations: [B, T + 1] to [B, T], true for each target that is trained on.
        self.trained_targets: Callable[[Tensor], Tensor] | None = None
        self.before_gradients: Callable[[Tensor], None] | None = None  # a check, which is given the rows
        self.marked_at_zero = True
        self.own_attributes = set(vars(self))  # as against an edit's

    def load_weights(self, model: Model) -> None:
        """A fine-tuning gives the new model its source's here."""

    def backward(self, rows: Tensor, total: int, phase: Any, step: int) -> Tensor:
        """Add the gradient of this rank's rows. Returns its share of the mean objective and next-token loss."""
        raise NotImplementedError

    def step(self, rows: Tensor, total: int, phase: Any, step: int) -> Tensor:
        """Returns the objective, the next-token loss and the gradient's norm, still on the device."""
        raise NotImplementedError

    # Which rows

    def count_groups(self, total: int, phase: Any) -> int:
        """How many groups a step forms of its `total` rows; 0 if it forms none."""
        return 0

    def my_rows(self, total: int, phase: Any) -> list[int]:
        """Which of a step's rows this rank takes."""
        groups = self.count_groups(total, phase) or total  # without groups, each row is dealt out alone
        # Rows are dealt to the groups in turn, and the groups to the ranks in turn.
        return [row for row in range(total) if row % groups % self.world.size == self.world.rank]

    def my_groups(self, rows: Tensor, total: int, phase: Any) -> list[tuple[int, Tensor]]:
        """This rank's rows by group: each group's number, and its rows."""
        groups = self.count_groups(total, phase)
        group_of_row = torch.tensor(self.my_rows(total, phase), dtype=torch.int64) % groups
        mine = range(self.world.rank, groups, self.world.size)
        return [(group, rows[group_of_row == group]) for group in mine]

    def tokens_trained(self, planned: int) -> int:
        """In the last step. An edit may have shortened its rows, or cut each into several."""
        if not self.last_step:
            return planned
        rows, total, phase, _ = self.last_step
        length = rows.size(1) - 1
        mine = len(self.my_rows(total, phase)) if length != self.cfg.seq_len else 0
        if not mine or planned != total * self.cfg.seq_len:
            return planned
        return round(total * length * len(rows) / mine)

    def micro_size(self, total: int, phase: Any) -> int:
        return micro_batch_rows(total, self.world.size, self.count_groups(total, phase), self.micro)

    def micro_batches(self, rows: Tensor, total: int, phase: Any) -> Iterator[tuple[Tensor, Tensor, bool]]:
        """Equal micro-batches: each one's tokens, 1 for each of its real rows, and whether it is the last.

        The last is padded with rows of zeros, so that one compiled shape serves.
        """
        size = self.micro_size(total, phase)
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            real = (torch.arange(size) < len(part)).float()  # [size]
            padded = F.pad(part, (0, 0, 0, size - len(part)))  # [size, T + 1]
            is_last = start + size >= len(rows)
            LEDGER.settle()
            yield self.world.send(padded), self.world.send(real), is_last

    # One micro-batch

    def with_added_losses(self, objective: Tensor, real: Tensor) -> Tensor:
        """The objective, a sum over tokens, with all that add_loss was given in this micro-batch."""
        for mean in LEDGER.settle(real):
            real_tokens = real.sum() * self.cfg.seq_len
            objective = objective + mean * real_tokens
        return objective

    def backpropagate(self, objective: Tensor, tokens: int, last: bool) -> None:
        """Add the gradient of objective / tokens. In a step's last pass, finished gradients go to their owners."""
        if last and self.world.size > 1:
            reached = self.weight_copies.originals(parameters_behind(objective))
            self.optimizer.expect_last_pass(reached)
        self.stopwatch.turn_to("backward")
        (objective * (self.loss_scale / tokens)).backward()
        self.stopwatch.turn_to("forward")
        self.world.tick(meeting=False)

    # Plastic parameters

    def mark_gradients(self, are_zero: bool) -> None:
        """Remember the plastic parameters' gradients as they are now, in their spares."""
        self.marked_at_zero = are_zero
        if not are_zero:
            for p, spare in self.plastic:
                spare.copy_(p.grad)

    def gradients_since_mark(self) -> list[Tensor]:
        if self.marked_at_zero:
            return [p.grad for p, _ in self.plastic]
        return [torch.sub(p.grad.to(spare.device), spare, out=spare) for p, spare in self.plastic]

    @contextlib.contextmanager
    def weights_moved(self, directions: list[Tensor], rate: Tensor) -> Iterator[None]:
        """Add rate * direction to each plastic parameter for a while. Its exact value is kept, and comes back."""
        overflow_possible = self.model.kernels.precision == "fp16"
        moved: list[tuple[Tensor, Tensor, Tensor | None]] = []  # a parameter, its own memory, and its value if copied
        try:
            with torch.no_grad():
                for (p, spare), direction in zip(self.plastic, directions, strict=True):
                    room = spare if spare.device == p.device else None
                    target = torch.addcmul(p, direction.to(p.device), rate.to(p.device), out=room)
                    if overflow_possible:  # the step will be redone, if its loss stays finite
                        torch.where(target.isfinite(), target, p, out=target)
                    if room is None:  # the device has no room for both, so the host keeps the value
                        moved.append((p, p.data, spare.copy_(p)))
                        p.copy_(target)
                    else:  # the parameter points at the spare, and nothing is copied
                        moved.append((p, p.data, None))
                        p.data = target
            yield
        finally:
            for p, its_memory, value in moved:
                if value is not None:
                    its_memory.copy_(value)
                p.data = its_memory

    # The whole step

    @contextlib.contextmanager
    def only_trained_targets(self, rows: Tensor, total: int) -> Iterator[None]:
        """Within it, Model.target_weights makes the loss the mean over the trained targets of the whole step.

        They are counted over all ranks first, so neither the micro-batches nor the number of ranks changes a weight.
        """
        trained_targets = self.trained_targets
        if trained_targets is None:
            yield
            return
        my_count = self.world.send(trained_targets(rows).sum())
        count = self.world.sum(my_count)
        weight = total * self.cfg.seq_len / count.clamp_min(1)  # the trainer divides by all of the step's positions
        was_asked = False

        def weigh(part: Tensor) -> Tensor:
            nonlocal was_asked
            was_asked = True
            return trained_targets(part) * weight

        self.model.weigh_targets = weigh
        yield
        if len(rows) and not was_asked:
            raise UserError(
                "this trainer's loss would train on the user's tokens too: "
                "weight each target by self.target_weights(rows, real), as the shipped GPT.loss does"
            )

    def gradients(self, rows: Tensor, total: int, phase: Any, step: int) -> Tensor:
        """Objective, next-token loss and squared gradient norm, over all ranks. Retries while memory runs out."""
        if self.before_gradients:
            self.before_gradients(rows)
        PASSES.begin()
        optimizer = self.optimizer
        undo = self.remember_state()
        while True:
            self.stopwatch.turn_to("forward")
            optimizer.zero_gradients()
            sums = None
            try:
                with LEDGER.opened(), self.only_trained_targets(rows, total):
                    sums = self.backward(rows, total, phase, step)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            squared = optimizer.finish_gradients()  # even so: the other ranks are waiting for these transfers

            # One collective tells every rank whether any ran out of memory, and which optional shards any has used.
            used_here = [id(shard.params[0]) in optimizer.used for shard in optimizer.optional]
            any_ran_out, *used = self.world.agree(sums is None, *used_here)
            optimizer.unused = {shard for shard, is_used in zip(optimizer.optional, used, strict=True) if not is_used}
            PASSES.extend()
            if sums is not None and not any_ran_out:
                return self.world.sum(torch.cat([sums, squared[None]]))
            self.use_less_memory(self.micro_size(total, phase))
            undo()

    def remember_state(self) -> Callable[[], None]:
        """Returns a function that puts the buffers and the ledger back, for passes that must leave no trace."""
        logged = LEDGER.state()
        before = {name: x.clone() for name, x in saved_buffers(self.model).items()}

        @torch.no_grad()
        def restore() -> None:
            LEDGER.restore(logged)
            for name, x in before.items():
                self.model.get_buffer(name).copy_(x)

        return restore

    def use_less_memory(self, failed_size: int) -> None:
        if failed_size > 1:
            self.micro = failed_size // 2
        elif not self.model.recompute:
            self.micro = 1
            self.model.recompute = True
        elif self.plastic and not self.model.spares_on_host:
            self.model.spares_on_host = True
            self.plastic = [(p, torch.empty_like(p, device="cpu")) for p, _ in self.plastic]
        else:
            raise DoesNotFit("out of memory at one row per micro-batch: use more or larger GPUs, or a smaller model")
        self.world.say(f"memory ran out: going on with micro-batches of {self.micro}, and the same global batch")
        torch.cuda.empty_cache()

    def overflowed(self, results: Tensor) -> bool:
        """Adjust fp16's loss scale. Nothing else waits for the device within a step."""
        objective, _, grad_norm = results.tolist()
        # A finite loss with a gradient that is not finite means that the scaled backward pass has overflowed.
        if math.isfinite(objective) and not math.isfinite(grad_norm) and self.loss_scale > 1:
            self.loss_scale /= 2
            self.clean_steps = 0
            return True
        self.clean_steps += 1
        if self.clean_steps % 200 == 0 and self.loss_scale < LARGEST_LOSS_SCALE:
            self.loss_scale *= 2
        return False

    def sum_gradients(self, rows: Tensor, total: int, phase: Any, step: int) -> Tensor:
        """Run `backward`, and sum the gradients over the ranks. Every parameter's .grad is then the step's.

        Returns the mean objective, the mean next-token loss and the gradient's norm.
        """
        loss_scale = self.loss_scale
        undo = self.remember_state()
        self.last_step = (rows, total, phase, step)
        results = self.gradients(rows, total, phase, step)
        self.stopwatch.turn_to("optimizer")
        results[2] = results[2].sqrt() / loss_scale  # from the scaled gradient's squared norm to the true norm
        if self.model.kernels.precision != "fp16":
            return results
        if self.overflowed(results):
            undo()
            return self.sum_gradients(rows, total, phase, step)  # redone rather than skipped, so that no data is lost
        self.optimizer.scale_gradients(1 / loss_scale)
        return results

    def warm_up(self, schedule: Any, steps: Iterable[int]) -> None:
        """Compile every graph that the run will need, off the training clock, and change no state."""
        undo = self.remember_state()
        examples = {}  # a step for each number of rows and kind of phase
        for step in steps:
            phase = schedule.at(step)
            total = len(schedule.rows(step))
            examples[total, kind_of_phase(phase)] = step
        for step in list(examples.values())[:MOST_WARM_UPS]:
            total = len(schedule.rows(step))
            phase = schedule.at(step)
            count = len(self.my_rows(total, phase))
            if not self.count_groups(total, phase):  # one micro-batch will do
                count = self.micro_size(total, phase)
            rows = torch.zeros(count, self.cfg.seq_len + 1, dtype=torch.int64)
            with switches_restored(self), without_new_hooks(self.model):
                self.gradients(rows, total, phase, step)
        self.optimizer.zero_gradients()
        self.optimizer.check_compiled_rules(self.model.trial_phase(whole_step=True))
        undo()


@PASSES.off_the_clock()
def evaluate(model: Model, world: World, mine: Tensor, total: int, phase: Any, micro: int) -> Tensor:
    """The loss at every position of `total` rows, on all ranks. Rank r brings rows r, r + world size and so on."""
    # Each rank fills its own rows and leaves zeros in the others, so the sum over the ranks has them all.
    losses = torch.zeros(total, model.cfg.seq_len, device=world.device)
    my_losses = losses[world.rank :: world.size]  # a view
    model.eval()
    done = 0
    while done < len(mine):
        part = mine[done : done + micro]
        count = len(part)
        if model.kernels.compile:  # one shape, one graph
            part = F.pad(part, (0, 0, 0, micro - count))
        try:
            with LEDGER.opened(False):
                my_losses[done : done + count] = model.token_losses(world.send(part), phase)[:count]
            done += count
        except RuntimeError as error:
            if micro == 1 or not is_out_of_memory(error):
                raise
            micro //= 2  # no collective is under way, so the other ranks need not know
        world.tick(meeting=False)
    model.train()
    return world.sum(losses)
