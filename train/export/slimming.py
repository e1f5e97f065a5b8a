"""Take out of a run's bundle the modules that the run did not use, and put stubs in their place.

A module goes only if all that the rest takes from it has a stub here, and if the trainer uses it only in code that is
as it was shipped. So a bundle of another version, or an edit that this file does not foresee, keeps more.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bundler.files import SHIPPED_TRAINER, read_code
from bundler.parts import HEADING, SEAL, part
from bundler.scopes import global_uses, in_one_scope, names_bound

# Stubs. NAME stands for the name in the bundle, and WHAT for the feature.
REFUSES = """def NAME(*args, **kwargs):
    raise UserError("this script was exported without WHAT: use the trainer in slowrun-playbook")"""
DOES_NOTHING = "def NAME(*args, **kwargs):\n    pass"
REFUSES_A_FORK = """def NAME(trainer):
    if trainer.cfg.fork_from or trainer.cfg.fork_step:
        raise UserError("this script was exported without WHAT: use the trainer in slowrun-playbook")
    return []"""
IS_FALSE = "def NAME(*args):\n    return False"
CHANGES_NOTHING = "def NAME(first, *args):\n    return first"
IS_EMPTY = "NAME = {}"
IS_NONE = "NAME = None"


@dataclass(frozen=True)
class Feature:
    what: str
    path: str  # a module of train/, or a folder of them
    stubs: dict[str, str] = field(default_factory=dict)
    settings: tuple[str, ...] = ()  # it stays if the run has any of these switched on


# One that uses another comes before it.
FEATURES = (
    Feature("--describe", "harness/describe.py", {"serve_description": REFUSES}),
    Feature("tokenizers", "harness/codec.py"),
    Feature("describing a fork", "harness/fork_description.py"),
    Feature("forks", "harness/fork_start.py", {"begin_fork": REFUSES_A_FORK, "skip_missed_members": DOES_NOTHING}),
    Feature(
        "the self-check",
        "harness/self_check/",
        {"serve_self_check": REFUSES, "require_self_check": DOES_NOTHING, "RunChecks": DOES_NOTHING},
    ),
    Feature("the checks of an edit's result", "harness/result_checks.py"),
    Feature("the check of an edit's mixtures", "harness/fixed_weights.py", {"with_validation": DOES_NOTHING}),
    Feature("reading from S3", "harness/s3.py", {"find_remote_files": REFUSES}),
    Feature("wandb", "harness/wandb_upload.py", {"Uploader": REFUSES}, ("wandb_project",)),
    Feature(
        "fp8",
        "harness/fp8.py",
        {
            "fp8_product": REFUSES,
            "exact_scale": REFUSES,
            "fp8_linears": REFUSES,
            "Fp8Linears": "class NAME:\n    apply = fp8_linears",
        },
        ("fp8_head", "fp8_layers"),
    ),
    Feature(
        "older stored formats",
        "harness/older_formats.py",
        {
            "RELEASED_TRAINERS": IS_EMPTY,
            "VERSION_1_RECIPES": IS_EMPTY,
            "VERSION_1_SETTINGS": IS_EMPTY,
            "has_old_recipes": IS_FALSE,
            "settings_then": CHANGES_NOTHING,
            "present_checkpoint": CHANGES_NOTHING,
            "with_present_names": CHANGES_NOTHING,
            "as_a_present_model": CHANGES_NOTHING,
        },
    ),
    Feature("--copy-pointer", "addons/copy_pointer.py", {"CopyPointer": REFUSES}, ("copy_pointer",)),
    Feature("--mixture-rows", "addons/fitted_mixture.py", {"FittedMixture": REFUSES}, ("mixture_rows",)),
    Feature("--eval-logit-avg", "addons/saved_average.py", {"score_snapshots": REFUSES}, ("eval_logit_avg",)),
    Feature("the spellings of Slowrun's own flags", "addons/slowrun_flags.py", {"SlowrunFlags": IS_NONE}),
)


class Part:
    """Of a bundle, with its heading."""

    def __init__(self, text: str) -> None:
        heading = HEADING.match(text)
        assert heading
        self.kind = heading[1]
        self.name = heading[2]
        self.text = text
        self.statements = ast.parse(text).body
        self.used = names_used(self.statements)


def names_used(statements: list[ast.stmt]) -> set[str]:
    return {node.id for node in global_uses(in_one_scope(statements), set(), set()) if isinstance(node, ast.Name)}


def members(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """Functions, methods, fields, base classes and other statements."""
    for node in statements:
        if isinstance(node, ast.ClassDef):
            yield from ast.iter_child_nodes(node)
        else:
            yield node


def code_using(names: set[str], statements: list[ast.stmt]) -> set[str]:
    def uses_one(member: ast.AST) -> bool:
        return any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(member))

    return {ast.dump(member) for member in members(statements) if uses_one(member)}


def without(feature: Feature, parts: list[Part], shipped: list[ast.stmt]) -> list[Part]:
    """The same parts if it cannot go."""
    own = [each for each in parts if each.kind != "trainer" and each.name.startswith(f"train/{feature.path}")]
    rest = [each for each in parts if each not in own]
    defined = {name for each in own for name in names_bound(in_one_scope(each.statements), by_imports=False)}
    needed = defined & {name for each in rest for name in each.used}
    trainer = [node for each in rest if each.kind == "trainer" for node in each.statements]
    if not own or needed - feature.stubs.keys() or code_using(needed, trainer) - code_using(needed, shipped):
        return parts

    if needed:
        stubs = [stub.replace("NAME", name) for name, stub in feature.stubs.items() if name in needed]
        text = "\n\n\n".join(stubs).replace("WHAT", feature.what)
        lines = [f"# Left out, as the run did not use it: {feature.what}.", text]
        rest.insert(parts.index(own[0]), Part(part("stubs", f"train/{feature.path}", 1, lines)))
    return rest


def slimmed(bundle: str, settings: dict[str, Any]) -> str:
    """It also loses its recipes, which would override the defaults, and the digests that vouch for its text."""
    bundle = re.sub(rf"(?m)^{re.escape(SEAL)}.*\n", "", bundle)
    starts = [found.start() for found in HEADING.finditer(bundle)]
    parts = [Part(bundle[start:end]) for start, end in zip(starts, [*starts[1:], len(bundle)], strict=True)]
    parts = [each for each in parts if each.kind not in ("recipes", "digest")]
    shipped = ast.parse(read_code(SHIPPED_TRAINER)).body
    for feature in FEATURES:
        if not any(settings.get(name, True) for name in feature.settings):
            parts = without(feature, parts, shipped)
    return bundle[: starts[0]] + "".join(each.text for each in parts)
