"""Apply the update rules, with their state sharded among the ranks.

A shard's gradient is summed on its owner while the backward pass goes on, and its new weights are sent out while other
shards are updated.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.code_scan import reads_gradients
from harness.errors import UserError, first_line
from harness.model import Model
from harness.parameters import EVERY_STEP, ONLY_MULTIPLIED, has_tag, is_hooked, is_table, saved_buffers
from harness.ranks import World
from harness.rules import CompiledRule, Rule, State, assign_rules, initial_state, state_like, update_declared
from harness.shards import ParameterShard, assign_owners, cut_bank, form_banks
from harness.timing import PASSES, Stopwatch


class Optimizer:
    def __init__(self, model: Model, world: World) -> None:
        self.model = model
        self.world = world
        self.rules, _ = assign_rules(model)
        self.is_compiled = model.kernels.compile  # whether a CompiledRule runs under torch.compile
        # If an edit reads gradients, every rank gets their sums, and they outlast the update.
        self.shows_gradients = reads_gradients(type(model))

        self.banks = form_banks(model, self.rules)
        shards: list[ParameterShard] = []
        for members in self.banks:
            first_name = next(iter(members))  # the parameters of a bank share one rule
            shards += cut_bank(members, self.rules[first_name], model.vocab, world.size)
        assign_owners(shards, world.size)
        # Every rank must start its transfers in one order. This is the order in which gradients become ready.
        place = {id(p): index for index, p in enumerate(model.parameters_by_first_use())}
        self.shards = sorted(shards, key=lambda shard: -place.get(id(shard.params[0]), -1))
        self.mine = [shard for shard in self.shards if shard.owner == world.rank]
        self.optional = [shard for shard in self.shards if not has_tag(shard.params[0], EVERY_STEP)]
        # Each parameter's weights and gradient, as views into its bank.
        self.homes = {}
        for shard in self.shards:
            for p in shard.params:
                self.homes[p] = (p.data, p.grad)

        self.used: set[int] = set()  # the parameters that have had a gradient in this step, on this rank
        self.unused: set[ParameterShard] = set()  # the optional shards that have had none on any rank
        self.dropped: set[int] = set()  # the parameters whose gradient an edit has set to None in this step
        self.own_steps: dict[str, int] = {}  # how many a parameter has taken, if it has missed some of the run's
        self.ready: set[int] | None = None  # during a step's last backward pass, the parameters that it has finished
        self.transfers: list[Any] = []
        self.holds_rounded = False  # whether other ranks' weights are here only as far as bf16 has them
        self.is_finite: Tensor | None = None  # whether the step's losses and gradient are; see hold_unless_finite
        self.before_step: Callable[[], None] | None = None  # a check
        self.stopwatch = Stopwatch(world.device)
        for p, (_, grad) in self.homes.items():
            p.register_post_accumulate_grad_hook(self.on_gradient)
            # An optional parameter counts as used only if autograd reaches it.
            if model.kernels.fused_sums and has_tag(p, EVERY_STEP) and not is_hooked(p) and grad is not None:
                vars(p)["gradient_sum"] = grad.data

        # Different GPU models initialise differently from one seed, so copy the owners' weights.
        self.broadcast_weights()
        self.reset_state()

    def reset_state(self) -> None:
        """A rule's first state may depend on the weights, so call this when they have been replaced."""
        for shard in self.mine:
            shard.state = initial_state(shard.rule, shard.weights)
            shard.averages = {name: torch.zeros_like(shard.weights) for name in self.model.cfg.running_averages()}

    def main_rule(self) -> Rule:
        """The rule that updates the most weights, not counting the vocabulary's tables."""
        counts = {id(rule): 0 for rule in self.rules.values()}
        for name, rule in self.rules.items():
            p = self.model.get_parameter(name)
            if not is_table(p, self.model.vocab):
                counts[id(rule)] += p.numel()
        return max(self.rules.values(), key=lambda rule: counts[id(rule)])

    # Gradients

    def expect_last_pass(self, reached: set[int]) -> None:
        """Send each gradient as soon as it is complete. One that this pass does not reach is complete already."""
        every_parameter = {id(p) for p in self.homes}
        self.ready = every_parameter - reached
        self.send_gradients(self.ready)

    def on_gradient(self, p: Tensor) -> None:
        self.used.add(id(p))
        self.dropped.discard(id(p))
        if self.ready is None:
            return
        if id(p) in self.ready:
            raise UserError(
                "a parameter got more gradient after its own had left for another rank: "
                "if you call torch.utils.checkpoint, pass use_reentrant=False"
            )
        self.ready.add(id(p))
        self.send_gradients(self.ready)

    def send_gradients(self, ready: set[int] | None = None) -> None:
        """Start the next transfers, as far as their parameters are ready; without `ready`, all that are left."""
        if self.world.size == 1:
            return
        started = len(self.transfers)
        for shard in self.shards[started:]:
            if ready is not None and any(id(p) not in ready for p in shard.params):
                return
            if self.shows_gradients:
                transfer = dist.all_reduce(shard.flat_grad, async_op=True)
            else:
                transfer = dist.reduce(shard.flat_grad, shard.owner, async_op=True)
            self.transfers.append(transfer)

    def finish_gradients(self) -> Tensor:
        """Wait until the owners hold the summed gradients; return this rank's share of their squared norm."""
        self.take_back_assigned()
        self.world.tick()
        self.stopwatch.turn_to("communication" if self.world.size > 1 else "optimizer")
        self.send_gradients()
        for transfer in self.transfers:
            transfer.wait()
        self.ready = None
        self.transfers = []
        if not self.mine:
            return torch.zeros((), device=self.world.device)
        gradients = [shard.flat_grad.view(-1) for shard in self.mine]
        squared_norms = [torch.dot(grad, grad) for grad in gradients]
        return torch.stack(squared_norms).sum()

    def take_back_assigned(self) -> None:
        """An edit may assign to p.data or p.grad, which would cut the parameter off from its bank."""
        for p, (data, grad) in self.homes.items():
            if p.data_ptr() != data.data_ptr():
                p.data = data.copy_(p.data)
            if grad is None or p.grad is grad:
                continue
            if p.grad is None:
                grad.zero_()
                self.dropped.add(id(p))
            else:
                grad.copy_(p.grad.detach())
                self.dropped.discard(id(p))
            p.grad = grad

    def zero_gradients(self) -> None:
        self.take_back_assigned()
        for shard in self.shards:
            shard.flat_grad.zero_()
        self.used.clear()
        self.dropped.clear()
        self.is_finite = None

    @torch.no_grad()
    def scale_gradients(self, factor: Tensor | float) -> None:
        """Multiply all the summed gradients."""
        self.take_back_assigned()
        summed = self.shards if self.shows_gradients else self.mine
        for shard in summed:
            shard.flat_grad.mul_(factor)

    @torch.no_grad()
    def hold_unless_finite(self, results: Tensor) -> None:
        """If any of `results` is not finite, keep it out of the weights, where it would spread and hide its origin.

        On a CPU the update is left out. Asking a GPU would mean waiting for it, so there the gradients become 0.
        """
        self.is_finite = results.isfinite().all()
        if self.world.device.type != "cpu":
            self.take_back_assigned()
            is_spoilt = ~self.is_finite
            for shard in self.mine:
                shard.flat_grad.masked_fill_(is_spoilt, 0)

    def was_sound(self) -> bool:
        """Whether the last step's losses and gradient were finite. This waits for the device."""
        return self.is_finite is None or bool(self.is_finite)

    # Updates

    def runs_compiled(self, rule: Rule) -> bool:
        if not self.is_compiled or not isinstance(rule, CompiledRule):
            return False
        return type(rule).update is CompiledRule.update  # a rule that overrides update() runs as it is written

    def apply_compiled(self, rule: Any, weights: Tensor, grad: Tensor, state: State, scheduled: Tensor) -> None:
        self.model.run(type(rule).apply, rule, weights.detach(), grad.detach(), state, scheduled)

    def update_of(self, rule: Any) -> Callable[[Tensor, Tensor, State, Any], None]:
        if not self.runs_compiled(rule):
            return rule.update

        def update(weights: Tensor, grad: Tensor, state: State, phase: Any) -> None:
            scheduled = self.world.send(torch.tensor(rule.scheduled(phase)))
            self.apply_compiled(rule, weights, grad, state, scheduled)

        return update

    def resting_parameters(self) -> set[str]:
        """Those that this step leaves alone, as torch.optim does one without a gradient."""
        resting = set()
        for shard in self.shards:
            for name, p in zip(shard.names, shard.params, strict=True):
                if shard in self.unused or not p.requires_grad or id(p) in self.dropped:
                    resting.add(name)
        return resting

    def step_for(self, name: str, rule: Any, phase: Any) -> int:
        """A parameter's own count of steps. Where that makes no difference, as to Muon, it is the run's."""
        step: int = self.own_steps.get(name, phase.step)
        is_told_by_schedule = step != phase.step and type(rule).update is CompiledRule.update
        if is_told_by_schedule and rule.scheduled(phase._replace(step=step)) == rule.scheduled(phase):
            step = phase.step
        return step

    def update(self, shard: ParameterShard, phase: Any, resting: set[str]) -> None:
        """Neighbours in a stack are updated together if they have taken equally many steps, as is usual."""
        steps = [None if name in resting else self.step_for(name, shard.rule, phase) for name in shard.names]
        start = 0
        for step, neighbours in itertools.groupby(steps):
            members = slice(start, start + len(list(neighbours)))
            start = members.stop
            if step is not None:
                self.update_members(shard, members, phase._replace(step=step))

    def update_members(self, shard: ParameterShard, members: slice, phase: Any) -> None:
        weights, grad, state = shard.weights, shard.grad, shard.state
        update = self.update_of(shard.rule)
        if shard.names[members] != shard.names:
            weights, grad = weights[members], grad[members]
            state = {key: x[members] for key, x in state.items()}
            update = shard.rule.update  # uncompiled, as each new shape would be compiled on the clock
        if self.shows_gradients:
            grad = grad.clone()
        update_declared(shard.rule, lambda its_state: update(weights, grad, its_state, phase), state)

    def count_step(self, step: int, resting: set[str]) -> None:
        for name in self.own_steps.keys() - resting:
            self.own_steps[name] += 1
        for name in sorted(resting):
            self.own_steps.setdefault(name, step)

    def step(self, phase: Any) -> None:
        """Apply each rule to its parameters, and give every rank the result."""
        if self.before_step:
            self.before_step()
        for name, p in self.model.named_parameters():
            if p.requires_grad and p not in self.homes:
                raise UserError(
                    f"{name} was frozen or absent when the optimizer was built, so it would never be trained: "
                    "make it trainable in the model's __init__, and freeze it for a while in Engine.step"
                )
        self.take_back_assigned()
        if self.world.device.type != "cpu" or self.was_sound():
            resting = self.resting_parameters()
            self.each_shard(lambda shard: self.update(shard, phase, resting), rounded=True)
            self.count_step(phase.step, resting)
        for buffer in saved_buffers(self.model).values():
            self.world.share(buffer)  # every rank takes rank 0's, as in PyTorch's DistributedDataParallel
        self.stopwatch.stop()
        PASSES.extend()

    @torch.no_grad()
    def compiled_rule_error(self, shard: ParameterShard, phase: Any) -> float:
        """The compiled rule's relative error against the plain code, over two steps on random values."""
        rule: Any = shard.rule
        # A hyperparameter that is 0 in this phase, such as the weight decay, would hide the code that it multiplies.
        hyperparameters = [value or 0.25 for value in rule.scheduled(phase)]
        scheduled = self.world.send(torch.tensor(hyperparameters))
        width = max(shard.params[0].shape, default=1)
        results = []
        for apply in (self.apply_compiled, type(rule).apply):
            generator = torch.Generator(self.world.device).manual_seed(0)
            weights = shard.as_its_rule_takes(torch.empty_like(shard.flat))
            grad = shard.as_its_rule_takes(torch.empty_like(shard.flat))
            weights.normal_(std=width**-0.5, generator=generator)
            before = weights.clone()
            state = initial_state(rule, weights)
            for _ in range(2):
                grad.normal_(generator=generator)
                apply(rule, weights, grad, state, scheduled)
            results.append([weights - before, *state.values()])
        errors = [relative_error(ours, plain.float()) for ours, plain in zip(*results, strict=True)]
        return torch.stack(errors).max().item()

    def check_compiled_rules(self, phase: Any) -> None:
        """Compile the rules for each of this rank's shapes. If one is wrong, the plain code runs instead."""
        compiled = [shard for shard in self.mine if self.runs_compiled(shard.rule)]
        one_of_each_shape = {(id(shard.rule), shard.weights.shape): shard for shard in compiled}
        for shard in one_of_each_shape.values():
            # bf16 explains 2%. A thin matrix has too few singular values to average over, and 9% has been seen.
            is_thin = min(shard.weights.shape[-2:], default=1) < 32
            allowed = 0.3 if is_thin else 0.08
            try:
                error = self.compiled_rule_error(shard, phase)
                problem = "" if error < allowed else f"it is {error:.0%} off"
            except torch._dynamo.exc.Unsupported as unsupported:
                problem = f"it fails ({first_line(unsupported)})"
            if problem:
                name = type(shard.rule).__name__
                print(f"note: rank {self.world.rank} runs {name} uncompiled: compiled, {problem}", flush=True)
                self.is_compiled = False
                return

    # Weights

    def round_transfers(self, exact: set[int]) -> None:
        """Send in bf16 the weights that are only ever used in bf16. Those with an id in `exact` are not."""
        for shard in self.shards:
            shard.travels_rounded = all(has_tag(p, ONLY_MULTIPLIED) and id(p) not in exact for p in shard.params)

    def start_broadcast(self, shard: ParameterShard, rounded: bool) -> tuple[Tensor, Any]:
        """Return the tensor that travels, which is the shard's own or a bf16 copy, and the transfer to wait for."""
        buffer = shard.flat
        if rounded and shard.travels_rounded:
            buffer = torch.empty_like(shard.flat, dtype=torch.bfloat16)
            if shard.owner == self.world.rank:
                buffer.copy_(shard.flat)
        return buffer, dist.broadcast(buffer, shard.owner, async_op=True)

    @torch.no_grad()
    def each_shard(self, change: Callable[[ParameterShard], Any], rounded: bool = False) -> None:
        """Let the owners change their shards' weights, and broadcast the result."""
        owned: list[list[ParameterShard]] = [[] for _ in range(self.world.size)]
        for shard in self.shards:
            owned[shard.owner].append(shard)

        # In each turn, every rank changes one of its shards, which then travels while the rank works on the next.
        transfers = []
        for turn in itertools.zip_longest(*owned):
            my_shard = turn[self.world.rank]  # None, once this rank has done all of its own
            if my_shard:
                change(my_shard)
            if self.world.size == 1:
                continue
            for shard in filter(None, turn):
                buffer, transfer = self.start_broadcast(shard, rounded)
                transfers.append((shard, buffer, transfer))

        self.world.tick()
        if transfers:
            self.stopwatch.turn_to("communication")
        for shard, buffer, transfer in transfers:
            transfer.wait()
            if buffer is not shard.flat and shard.owner != self.world.rank:
                shard.flat.copy_(buffer)
        self.holds_rounded = any(buffer is not shard.flat for shard, buffer, _ in transfers)

    def broadcast_weights(self) -> None:
        """Give every rank the owners' weights."""
        self.each_shard(change=lambda shard: None)

    def make_exact(self) -> None:
        """Call this on every rank before the weights are read for anything but a step."""
        if self.holds_rounded:
            self.broadcast_weights()

    def blend(self, key: str, share: float) -> None:
        """Move a running average toward the present weights."""
        for shard in self.mine:
            shard.averages[key].lerp_(shard.weights, share)

    def swap(self, key: str) -> None:
        """Exchange the weights with a running average."""

        def exchange(shard: ParameterShard) -> None:
            before = shard.weights.clone()
            shard.weights.copy_(shard.averages[key])
            shard.averages[key] = before

        self.each_shard(exchange)

    def state_parts(self) -> Iterator[tuple[str, ParameterShard, Tensor]]:
        """All that a checkpoint needs of each shard: the real tensor on its owner, and a scratch one elsewhere."""
        for shard in self.shards:
            state = shard.state
            averages = shard.averages
            is_mine = shard.owner == self.world.rank
            if not is_mine:
                state = state_like(shard.rule, shard.weights.shape)
                averages = dict.fromkeys(self.model.cfg.running_averages(), shard.weights)
            for kind, tensors in (("optimizer", state), ("averages", averages)):
                for key, x in tensors.items():
                    tensor = x if is_mine else shard.flat.new_empty(x.shape, dtype=x.dtype)
                    yield f"{kind}/{key}", shard, tensor


def relative_error(ours: Tensor, plain: Tensor) -> Tensor:
    distance = (ours.float() - plain).norm()
    return distance / plain.norm().clamp_min(1e-30)
