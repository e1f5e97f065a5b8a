"""What an edit's own code mentions: variables, files, and uses of autograd that a fast kernel would get wrong."""

from __future__ import annotations

import ast
import functools
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from harness.helpers import INPUT_FILE, files_by_full_path, imported_helpers
from harness.origins import IS_BUNDLE, bundle_parts
from harness.source import files_of, source_of

WRITING = r"\.(dump|save(z\w*|txt)?|write(_text|row)?|to_csv)|\.?(save_file|FileHandler)|open to write"
ANY_VARIABLE = "*"  # for an environment variable whose name the code works out


def last_name_in(node: ast.AST) -> str:
    """As b in a.b."""
    return getattr(node, "attr", getattr(node, "id", ""))


def reads_environment(source: ast.AST) -> bool:
    if isinstance(source, ast.Attribute) and source.attr == "get":
        source = source.value
    return last_name_in(source) in ("environ", "getenv")


def variable_read_by(node: ast.AST) -> str:
    """The name in os.environ["NAME"], os.environ.get("NAME"), os.getenv("NAME") or "NAME" in os.environ; or empty."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        source, name = node.value, node.slice
    elif isinstance(node, ast.Call) and node.args:
        source, name = node.func, node.args[0]
    elif isinstance(node, ast.Compare):
        source, name = node.comparators[0], node.left
    else:
        return ""
    if not reads_environment(source):
        return ""
    return str(name.value) if isinstance(name, ast.Constant) else ANY_VARIABLE


def opens_to_write(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or not last_name_in(node.func).lower().endswith(("open", "file")):
        return False
    arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
    return any(isinstance(each, ast.Constant) and re.fullmatch("[wax][bt+]*", str(each.value)) for each in arguments)


def capitals_in(node: ast.AST) -> set[str]:
    strings = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return {string for string in strings if re.fullmatch("[A-Z][A-Z0-9_]+", string)}


def variables_worked_out(tree: ast.Module) -> set[str]:
    """Where a name is not spelt out, any string in that function, or in a call of it, may be it or begin it."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    statements = [node for node in tree.body if not isinstance(node, ast.ClassDef | ast.FunctionDef)]
    readers = [node for node in (*functions, *statements) if ANY_VARIABLE in map(variable_read_by, ast.walk(node))]
    helpers = {node.name for node in readers if isinstance(node, ast.FunctionDef)}
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and last_name_in(node.func) in helpers]
    return set().union(*map(capitals_in, [*readers, *calls]))


def nodes_in_constructors(tree: ast.AST) -> set[ast.AST]:
    """Less any constructor that defines a function, such as a hook, as that runs later."""
    found: set[ast.AST] = set()
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and function.name == "__init__":
            _, *within = ast.walk(function)
            if not any(isinstance(node, ast.FunctionDef | ast.Lambda) for node in within):
                found.update(within)
    return found


@functools.cache
def names_in(code: bytes) -> frozenset[str]:
    """Each file is parsed once, whichever of its classes is asked about."""
    names = set()
    tree = ast.parse(code)
    before_training = nodes_in_constructors(tree)
    for node in ast.walk(tree):
        if variable := variable_read_by(node):
            names.add(f"${variable}")
        elif opens_to_write(node):
            names.add("open to write")
        elif isinstance(node, ast.Attribute):
            names.add(f".{node.attr}")
            if node.attr == "grad" and ast.unparse(node).endswith("autograd.grad"):
                names.add("autograd.grad")
            is_a_tensors = node.attr == "data" and ast.unparse(node.value) != "self"  # a trainer's is its tokens
            if is_a_tensors and node not in before_training:
                names.add("Tensor.data")
        elif isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Constant) and node.value == "grad":  # as in getattr(p, "grad")
            names.add(".grad")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(f'"{node.value}"')
    if f"${ANY_VARIABLE}" in names:
        names |= {f"${variable}" for variable in variables_worked_out(tree)}
    return frozenset(names)


@functools.cache
def names_in_own_code(kind: type) -> frozenset[str]:
    """The attributes, functions and strings that the trainer uses, with the modules that it imports from beside it.

    An environment variable that it reads is there as $NAME.
    """
    trainer = files_of(kind)[0]
    texts = [path.read_bytes() for path in imported_helpers(trainer).values()]
    if IS_BUNDLE:
        parts = [lines for heading, _, lines in bundle_parts() if heading["kind"] == "trainer"]
        texts += ["\n".join(lines).encode() for lines in parts]
    else:
        texts.append(trainer.read_bytes())
    return frozenset().union(*map(names_in, texts))


def outside_inputs(kind: type, cfg: Any) -> list[Path]:
    """The files that an edit names by a full path in its code, or by any path in one of its flags."""
    names = names_in_own_code(kind)
    if any(re.fullmatch(WRITING, name) for name in names):  # any of them may then be its output
        return []
    strings = [name[1:-1] for name in names if name.startswith('"')]
    given = [str(getattr(cfg, setting.name)) for setting in fields(cfg) if not setting.metadata.get("free")]
    by_flag = [Path(value) for value in given if re.fullmatch(INPUT_FILE, value) and os.path.isfile(value)]
    return [*files_by_full_path([*strings, *given]), *by_flag]


def is_never_read(field: str, model_class: type, config_class: type) -> bool:
    """Whether an edit has removed the last use of a field of the config."""
    own = names_in_own_code(model_class)
    if own & {f".{field}", f'"{field}"', "asdict", "vars", ".__dict__"}:  # the last three may read any field
        return False
    return not re.search(rf"\.{field}\b".encode(), source_of(config_class))


def probes_gradients(kind: type) -> bool:
    """Whether an edit asks autograd for gradients. With fused sums, many never pass through it."""
    probes = {"autograd.grad", ".retain_grad", ".register_hook", ".register_full_backward_hook"}
    return bool(probes & names_in_own_code(kind))


def bypasses_autograd(kind: type) -> bool:
    """Whether an edit may change a parameter through `.data`, which no version counter shows."""
    return "Tensor.data" in names_in_own_code(kind)


def reads_gradients(kind: type) -> bool:
    """Whether an edit looks at a parameter's gradient, which the shipped trainer never does."""
    return any(name == ".grad" or name.lstrip(".").startswith("clip_grad") for name in names_in_own_code(kind))
