"""Edits of a trainer that would have no effect, so that the baseline would be trained under the idea's name."""

from __future__ import annotations

import ast
from collections import Counter

from bundler.files import SHIPPED_TRAINER, BundleError, read_code
from bundler.modules import Module

# What programs/chain.py replaces, by class: whole methods, and the variables of `at` that it discards.
REPLACED_IN_A_CHAIN = {"Schedule": ("rows", "lr_factor"), "Trainer": ("make_loader", "after_validation")}
DISCARDED_IN_A_CHAIN = ("lr", "decay")


def functions_named(tree: ast.AST, name: str) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name]


def refuse_repeated_rules(trainer: Module) -> None:
    """Of two equal keys Python keeps the last, whereas of two that fit a parameter the first counts."""
    functions = functions_named(trainer.tree, "update_rules")
    for table in (node for function in functions for node in ast.walk(function) if isinstance(node, ast.Dict)):
        counts = Counter(key.value for key in table.keys if isinstance(key, ast.Constant))
        if repeated := [key for key, count in counts.items() if count > 1]:
            raise BundleError(f"{trainer.name} has the key {repeated[0]!r} twice in update_rules: delete one line")


def code_unused_by_chains(tree: ast.Module) -> dict[str, list[str]]:
    """The statements of each such place."""
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    found = {}
    for owner in sorted(REPLACED_IN_A_CHAIN.keys() & classes.keys()):
        for name in REPLACED_IN_A_CHAIN[owner]:
            for method in functions_named(classes[owner], name):
                found[f"{owner}.{name}"] = list(map(ast.dump, method.body[bool(ast.get_docstring(method)) :]))
    for method in functions_named(classes["Schedule"], "at") if "Schedule" in classes else []:
        for node in ast.walk(method):
            if isinstance(node, ast.Assign | ast.AugAssign):
                target = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                if target in DISCARDED_IN_A_CHAIN:
                    found.setdefault(f"`{target}` in Schedule.at", []).append(ast.dump(node))
    return found


def refuse_edits_unused_by_chains(trainer: Module) -> None:
    shipped = code_unused_by_chains(ast.parse(read_code(SHIPPED_TRAINER)))
    for place, statements in code_unused_by_chains(trainer.tree).items():
        if statements != shipped.get(place):
            raise BundleError(
                f"{trainer.name} differs from {SHIPPED_TRAINER.name} in {place}, which a chain replaces with its own: "
                "undo that edit or make it in train/programs/chain.py, and `merge` the copy if it is out of date"
            )
