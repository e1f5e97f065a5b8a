"""Update rules: what an optimizer is to the harness, and which parameter takes which."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import FrozenInstanceError, asdict, dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from harness.config import flag
from harness.errors import UserError
from harness.ranks import to_device

State = dict[str, Tensor]


@dataclass(frozen=True)
class Rule:
    """An optimizer for some parameters. Its fields are its hyperparameters; all that changes goes in its state.

    `takes` says what `weights`, `grad` and the tensors of the state are. The last two are faster, and then each
    tensor of the state must have the first dimension of `weights`.

    "parameter"  one whole parameter at a time, as in torch.optim
    "matrices"   a stack of matrices, [N, outputs, inputs]. Each must be updated without regard to the others
    "values"     any part of some parameters, [N, ...]. Each value must be updated without regard to the others
    """

    lr: float
    takes: ClassVar[str] = "parameter"

    def init_state(self, weights: Tensor) -> State:
        """The harness shards what this returns among the ranks (ZeRO-1), saves it and restores it."""
        return {}

    def update(self, weights: Tensor, grad: Tensor, state: State, phase: Any) -> None:
        """Change `weights` in place. `grad` is summed over the ranks, and may be overwritten.

        Here `phase.step` counts the steps that these weights have taken, so not those in which they were frozen.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class CompiledRule(Rule):
    """A rule that is compiled on a GPU. What changes with the step comes as a tensor, so that one graph serves."""

    def scheduled(self, phase: Any) -> list[float]:
        """The hyperparameters that change with the step."""
        raise NotImplementedError

    def apply(self, weights: Tensor, grad: Tensor, state: State, scheduled: Tensor) -> None:
        raise NotImplementedError

    def update(self, weights: Tensor, grad: Tensor, state: State, phase: Any) -> None:
        scheduled = to_device(torch.tensor(self.scheduled(phase)), weights.device)
        self.apply(weights, grad, state, scheduled)


def fits(name: str, key: str) -> bool:
    """Whether a key of update_rules matches a parameter's name, or the end of that."""
    return fnmatch.fnmatchcase(name, key) or fnmatch.fnmatchcase(name, f"*.{key}")


def key_for(name: str, table: dict[str, Rule]) -> str | None:
    """The first key of update_rules that fits a parameter's name."""
    for key in table:
        if fits(name, key):
            return key
    return None


def describe_rule(rule: Rule) -> str:
    text = f"{type(rule).__name__}, learning rate {rule.lr:.3g}"
    if getattr(rule, "decays", False):
        text += ", with weight decay"
    return text


def check_rule(name: str, rule: Any, p: Tensor) -> None:
    if not isinstance(rule, Rule) or type(rule).update is Rule.update:
        raise UserError(
            f"the rule for {name} in update_rules has no update: give AdamW(lr), Muon(lr), "
            "or a subclass of Rule that defines update(self, weights, grad, state, phase)"
        )
    if rule.takes == "matrices" and p.dim() < 2:
        raise UserError(
            f"{name} is no matrix, so {type(rule).__name__} cannot update it: give it AdamW in update_rules"
        )


def may_be_absent(model: nn.Module, key: str) -> bool:
    """Whether the key is for a feature that is switched off, whose attribute is then None."""
    switched_off: set[str] = set()
    for module in model.modules():
        switched_off.update(name for name, value in vars(module).items() if value is None)
    return any(part in switched_off for part in key.split("."))


def fields_that_only_set(model: Any, idle_key: str, used_keys: set[str]) -> list[str]:
    """The numbers in the config that change the rule under this key, and no rule that is used.

    Each is halved in turn, to see which rules change.
    """
    cfg = model.cfg
    before = model.update_rules()
    found = []
    try:
        for name, value in asdict(cfg).items():
            if isinstance(value, float) and value:
                model.cfg = replace(cfg, **{name: value / 2})
                changed = {key for key, rule in model.update_rules().items() if rule != before.get(key)}
                if idle_key in changed and not changed & used_keys:
                    found.append(name)
    finally:
        model.cfg = cfg
    return found


def tied_notes(model: Any, table: dict[str, Rule], used_keys: set[str]) -> Iterator[str]:
    """A parameter with two names takes the rule of its first. A flag for the other's is refused."""
    first_names: dict[Tensor, str] = {}
    for name, p in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(p, name)
        key = key_for(name, table)
        if first == name or key is None or key in used_keys:
            continue
        note = f"{name} is tied to {first}, and takes its rule"
        idle = fields_that_only_set(model, key, used_keys)
        given = [field_name for field_name in idle if field_name in model.cfg.given]
        if given:
            raise UserError(f"{flag(given[0])} would do nothing, as {note}: leave it out")
        if idle:
            note += f", so {', '.join(map(flag, idle))} has no effect"
        yield note


def state_layout(model: Any) -> dict[str, str]:
    """Each parameter's shape and optimizer, in words. Models that agree in these can share a checkpoint."""
    rules, _ = assign_rules(model)
    layout = {}
    for name, p in model.named_parameters():
        trained = f"under {type(rules[name]).__name__}" if name in rules else "frozen"
        layout[name] = f"{list(p.shape)} {trained}"
    return layout


def refuse_shadowed_keys(table: dict[str, Rule], used_keys: set[str], trained: list[str]) -> None:
    """A key that singles some parameters out does nothing below a wider one that fits them."""
    for key in sorted(table.keys() - used_keys):
        winners = [str(key_for(name, table)) for name in trained if fits(name, key)]
        is_below_plain_names = not key.isidentifier() and key != "*" and all(map(str.isidentifier, winners))
        if winners and (is_below_plain_names or any(map(str.isdigit, key.split(".")))):
            raise UserError(
                f"the key {key!r} of update_rules would do nothing, as the first key that fits counts: "
                f"move it above {winners[0]!r}, or name only the parameters that it is for"
            )


def assign_rules(model: Any) -> tuple[dict[str, Rule], list[str]]:
    """The rule of each trained parameter, and notes on those that took a default and on keys that fit nothing."""
    table = model.update_rules()
    rules = {}
    notes = []
    used_keys = set()
    for name, p in model.named_parameters():
        if not p.requires_grad:
            continue
        key = key_for(name, table)
        if key is None:
            module_name, _, _ = name.rpartition(".")
            rule = model.default_rule(table, model.get_submodule(module_name), p)
            in_any_layer = re.sub(r"\.\d+\.", ".*.", name)
            notes.append(f"{in_any_layer} is not in update_rules, so it takes a default: {describe_rule(rule)}")
        else:
            rule = table[key]
            used_keys.add(key)
        check_rule(name, rule, p)
        rules[name] = rule

    refuse_shadowed_keys(table, used_keys, list(rules))
    notes += tied_notes(model, table, used_keys)
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for key in table:
        if not any(fits(name, key) for name in names) and not may_be_absent(model, key):
            notes.append(f"the key {key!r} of update_rules fits no parameter")
    return rules, list(dict.fromkeys(notes))


def declared_state(rule: Rule, weights: Tensor) -> State:
    """What the rule's init_state returns, checked."""
    whose = f"{type(rule).__name__}.init_state"
    with torch.no_grad():
        state = rule.init_state(weights)
    if not isinstance(state, dict):
        raise UserError(f"{whose} must return a dict of tensors, not {state!r}")
    for key, x in state.items():
        if not isinstance(x, Tensor):
            raise UserError(f'{whose} gives "{key}" as {x!r}, and only tensors are saved: use torch.tensor(...)')
        if rule.takes != "parameter" and x.shape[:1] != weights.shape[:1]:
            raise UserError(
                f'{whose} gives "{key}" the shape {list(x.shape)} for a stack of {list(weights.shape)}: '
                'give it the same first dimension, or set takes = "parameter" in the class'
            )
    return state


def initial_state(rule: Rule, weights: Tensor) -> State:
    """What the rule declares, on the weights' device and in memory of its own."""
    state = {}
    for key, x in declared_state(rule, weights).items():
        state[key] = x.detach().to(weights.device, memory_format=torch.contiguous_format, copy=True)
    return state


class QuickZeros(TorchFunctionMode):
    """On the meta device, torch's own zeros_like first imports sympy, which adds a second to every start."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.zeros_like and args and args[0].is_meta and not kwargs:
            return torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
        return function(*args, **(kwargs or {}))


def state_like(rule: Rule, shape: Sequence[int]) -> State:
    """Only the shapes and types of the state. It takes no memory, unless init_state reads values."""
    try:
        with QuickZeros():
            state = declared_state(rule, torch.empty(shape, device="meta"))
    except (RuntimeError, NotImplementedError):
        state = declared_state(rule, torch.zeros(shape))
    return {key: torch.empty(x.shape, dtype=x.dtype, device="meta") for key, x in state.items()}


def state_bytes(rule: Rule, p: Tensor) -> int:
    shape: Sequence[int] = p.shape
    if rule.takes != "parameter":
        shape = (p.shape[:-2].numel(), *p.shape[-2:])  # such a rule takes a stack, [N, ...]
    return sum(x.nbytes for x in state_like(rule, shape).values())


def update_declared(rule: Rule, update: Callable[[State], Any], state: State) -> None:
    """Run an update, and refuse one that keeps state which init_state did not declare, as no checkpoint holds that."""
    whose = type(rule).__name__
    given = dict(state)
    attributes = set(vars(rule))
    try:
        update(given)
        has_changed_itself = set(vars(rule)) != attributes
    except FrozenInstanceError:
        has_changed_itself = True
    if has_changed_itself:
        raise UserError(
            f"{whose}'s update sets an attribute of the rule, which no checkpoint would hold: "
            f"keep that value in `state`, and declare it in {whose}.init_state"
        )
    undeclared = given.keys() - state.keys()
    if undeclared:
        key = min(undeclared)
        raise UserError(
            f'{whose}\'s update adds state["{key}"], which no checkpoint would hold: declare it in {whose}.init_state, '
            f'as in "{key}": torch.zeros_like(weights)'
        )
    for key, x in state.items():
        if given[key] is x:
            continue
        new = torch.as_tensor(given[key])  # the update has assigned to it, and not changed it in place
        if new.shape != x.shape:
            raise UserError(
                f'{whose}\'s update makes state["{key}"] {list(new.shape)}, and {whose}.init_state declares it '
                f"{list(x.shape)}: give it one shape"
            )
        given[key] = new.clone()  # it may be another tensor of the state, which is about to be overwritten
    for key, x in state.items():
        if given[key] is not x:
            x.copy_(given[key])
