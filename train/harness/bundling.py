"""Join a trainer and the modules that it uses into one file, which needs only torch, numpy and safetensors.

    echo '{"trainer": "my_gpt.py"}' | python -I train/harness/bundling.py
    python -I train/harness/bundling.py --stamp      # after a change to the shipped trainer

The request holds the arguments of make_bundle. The answer is {"bundle": text, "place": its place}, with what
`standing_of` gives, or {"error": message}.
This file needs only the standard library, so a login node answers at once.

The modules are laid end to end in one namespace. The trainer's text is kept as it is, line for line, but for its
imports of the harness, which become comments. Where it takes a name that another module has, that one gives way.
"""

from __future__ import annotations

import ast
import builtins
import hashlib
import json
import re
import sys
import tokenize
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

TRAIN = Path(__file__).absolute().parents[1]
SHIPPED_TRAINER = TRAIN / "train_gpt.py"
LARGEST_TRAINER = 2**24  # bytes

FOR_TRAINERS = ("harness", "addons")  # the packages that a trainer may import
FOR_PROGRAMS = (*FOR_TRAINERS, "programs", "evaluation", "inference", "export", "older", "train_gpt")
# A copy from before the harness has all the rest itself. older/ gives it the few names that it lacks.
PORTABLE = re.compile(r"harness\.(entry|program|describe|codec|recipes|files|saved_files|s3|origins|self_check\..*)")
# How such a copy starts, by its format. An adapter starts it instead.
OLDER_STARTS = {
    1: ["launch(lambda cfg, world: Trainer(cfg, world).run())"],
    2: ["Trainer(cfg, world).run()", "hand_over_fine_tuning()", "launch(main)"],
}

STAMP = re.compile(r"^# Version: (\w*)\n", re.MULTILINE)
HEADING = re.compile(r"^# ==== (\w+): (.+), from line (\d+) ====\n", re.MULTILINE)  # as origins.py reads them
PLACE = re.compile(r"^__file__ = take_place_*\((.+)\)$", re.MULTILINE)
HARNESS_DIGEST = "# SHA-256 of the harness above: "
SEAL = "# The trainer is the shipped one. SHA-256 of all above: "
SET_ASIDE = "#> "  # before each line of an import that the bundle has made needless

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class BundleError(Exception):
    """The message names the cause and the fix."""


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def read_code(path: Path) -> str:
    """As Python itself would read it."""
    try:
        if path.stat().st_size > LARGEST_TRAINER:
            raise BundleError(f"{path} is over {LARGEST_TRAINER // 2**20} MiB, so it is no trainer: give a Python file")
        with tokenize.open(path) as file:
            return file.read().removesuffix("\n") + "\n"
    except (SyntaxError, UnicodeError) as error:
        raise BundleError(f"{path} is not Python in UTF-8 ({error}): save it as UTF-8") from None


def version_of(text: str) -> str:
    """What the stamp of a shipped trainer with this text would be."""
    return digest_of(STAMP.sub("", text))[:12]


def stamp_in(text: str) -> str:
    found = STAMP.search(text)
    return found[1] if found else ""


# Names and scopes


def inner_nodes(scope: Any) -> list[ast.AST]:
    """The children that are evaluated within a scope. Defaults, annotations and decorators are evaluated around it."""
    if isinstance(scope, COMPREHENSIONS):
        first = scope.generators[0]
        others = [child for child in ast.iter_child_nodes(scope) if child is not first]
        return [first.target, *first.ifs, *others]
    return scope.body if isinstance(scope.body, list) else [scope.body]


def in_one_scope(roots: Sequence[ast.AST]) -> list[ast.AST]:
    """These nodes and all below them, without the insides of further scopes."""
    nodes = list(roots)
    for node in nodes:  # it grows as it is read
        if isinstance(node, ast.Name | ast.Constant):
            continue
        if isinstance(node, COMPREHENSIONS):
            nodes.append(node.generators[0].iter)
        elif isinstance(node, SCOPES):
            inner = inner_nodes(node)
            nodes += [child for child in ast.iter_child_nodes(node) if child not in inner]
        else:
            nodes += ast.iter_child_nodes(node)
    return nodes


def names_bound(scope: Sequence[ast.AST], by_imports: bool = True) -> set[str]:
    """`scope` is all the nodes of one, as in_one_scope gives them."""
    names = set()
    for node in scope:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, DEFINITIONS) and node.name:
            names.add(node.name)
        elif isinstance(node, ast.alias) and by_imports:
            names.add(node.asname or node.name.partition(".")[0])
    return names


def global_uses(scope: Sequence[ast.AST], enclosing: set[str], own: set[str]) -> Iterator[ast.Name | ast.Global]:
    """`enclosing` are the variables of the functions around this scope, and `own` those of its class."""
    local = enclosing | own
    for node in scope:
        if isinstance(node, ast.Global) or (isinstance(node, ast.Name) and node.id not in local):
            yield node
        elif isinstance(node, ast.ClassDef):
            inner = in_one_scope(node.body)
            yield from global_uses(inner, enclosing, names_bound(inner))
        elif isinstance(node, SCOPES + COMPREHENSIONS):
            inner = in_one_scope(inner_nodes(node))
            variables = enclosing | names_bound(inner)
            if hasattr(node, "args"):
                variables |= {arg.arg for arg in ast.iter_child_nodes(node.args) if isinstance(arg, ast.arg)}
            declared = {name for part in inner if isinstance(part, ast.Global) for name in part.names}
            yield from global_uses(inner, variables - declared, set())


def imports_in(tree: ast.Module) -> list[ast.Import | ast.ImportFrom]:
    """At any depth. An import is a statement, so expressions need no search."""
    nodes: list[ast.AST] = [tree]
    for node in nodes:
        for block in ("body", "orelse", "finalbody", "handlers", "cases"):
            nodes += getattr(node, block, [])
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


class External(NamedTuple):
    """What an import from outside the playbook binds: a module, or a name in one."""

    module: str
    name: str = ""

    def statement(self, bound: str) -> str:
        if self.name:
            return f"from {self.module} import {self.name}" + ("" if bound == self.name else f" as {bound}")
        return f"import {self.module}" + ("" if bound == self.module else f" as {bound}")


def is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


class Module:
    def __init__(self, kind: str, name: str, text: str) -> None:
        self.kind = kind
        self.name = name  # its path, as the user knows it
        self.lines = text.split("\n")[:-1]
        try:
            self.tree = ast.parse(text, name)
        except SyntaxError as error:
            raise BundleError(f"{name}, line {error.lineno}: {type(error).__name__}: {error.msg}") from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise BundleError(f"{name} is not Python ({error}): give a copy of train/train_gpt.py") from None
        self.top_level = in_one_scope(self.tree.body)
        self.defined = names_bound(self.top_level, by_imports=False)
        self.internal: dict[str, tuple[str, str]] = {}  # by the name here: a module of ours, and the name there
        self.external: dict[str, External] = {}
        self.submodules: set[str] = set()  # as in `import importlib.util`
        self.needless: list[ast.ImportFrom] = []

        at_top_level = set(self.top_level)
        for node in imports_in(self.tree):
            self.note_import(node, node in at_top_level)

    def note_import(self, node: ast.Import | ast.ImportFrom, at_top_level: bool) -> None:
        ours = FOR_TRAINERS if self.kind == "trainer" else FOR_PROGRAMS
        for alias in node.names:
            is_plain = isinstance(node, ast.Import)
            module = alias.name if isinstance(node, ast.Import) else node.module or ""
            package = module.partition(".")[0]
            bound = alias.asname or alias.name.partition(".")[0]
            if package in ours and (is_plain or alias.name == "*"):
                raise BundleError(
                    f"{self.name}, line {node.lineno}: name what you use, as in `from harness import log`"
                )
            if package in ours:
                self.internal[bound] = (module, alias.name)
            elif at_top_level and is_plain:
                self.external[bound] = External(module if alias.asname else package)
                self.submodules |= {module} if module != package and not alias.asname else set()
            elif at_top_level and module != "__future__":
                self.external[bound] = External(module, alias.name)
            if isinstance(node, ast.ImportFrom) and package in (*ours, "__future__") and node not in self.needless:
                self.needless.append(node)

    def last_guard(self) -> int:
        """The number of lines before the `if __name__ == "__main__":` that ends it; all of them if none does."""
        body = self.tree.body
        return body[-1].lineno - 1 if body and is_main_guard(body[-1]) else len(self.lines)

    def starting_statements(self) -> list[str]:
        """Those of its function `main`, and of its `if __name__ == "__main__":` at the end."""
        blocks: list[Any] = [node for node in self.tree.body if getattr(node, "name", "") == "main"]
        blocks += filter(is_main_guard, self.tree.body[-1:])
        return [ast.unparse(statement) for block in blocks for statement in block.body]

    def stored_format(self) -> int:
        """For a self-contained copy from before the harness, the format that it writes. Else 0."""
        for node in self.tree.body if not self.internal else ():
            if isinstance(node, ast.Assign) and (found := re.fullmatch(r"FORMAT_VERSION = ([12])", ast.unparse(node))):
                return int(found[1])
        return 0


Target = tuple[Module, str] | External  # what a global name stands for


class Bundler:
    def __init__(self, trainer: Module, program: str, recipe_folder: Path = TRAIN / "recipes") -> None:
        self.trainer = trainer
        self.recipe_folder = recipe_folder
        self.modules: dict[str, Module] = {}
        # What stands in for the harness and the trainer, if that is an older copy. Each sees only those after it.
        self.stand_ins: list[Module] = []
        if version := trainer.stored_format():
            self.stand_ins = [self.module(f"older.format_{older}") for older in range(2, version - 1, -1)]
            self.stand_ins.append(trainer)

        self.order: list[Module] = []
        self.seen: set[Module] = set()
        roots = [self.module("harness.origins"), trainer, *reversed(self.stand_ins)]
        if program:
            roots.append(self.module(f"programs.{program}"))
        for root in roots:
            self.visit(root)
        self.main = roots[-1]
        self.names: dict[Target, str] = {}  # in the bundle
        self.taken: set[str] = set()
        self.reserve_the_trainers_names()

    def module(self, dotted: str) -> Module:
        if dotted not in self.modules:
            stem = TRAIN.joinpath(*dotted.split("."))
            path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
            if not path.is_file():
                raise BundleError(f"{self.trainer.name} needs {dotted}, and there is no {path}: check the import")
            kinds = {"harness": "harness", "addons": "addon", "older": "adapter"}
            kind = kinds.get(dotted.partition(".")[0], "program")
            self.modules[dotted] = Module(kind, path.relative_to(TRAIN.parent).as_posix(), read_code(path))
        return self.modules[dotted]

    def target_of(self, user: Module, name: str) -> Target:
        """What one of a module's imported names stands for."""
        if name not in user.internal:
            return user.external[name]
        dotted, there = user.internal[name]
        if dotted == "harness.bundling":
            return External("builtins", "NotImplemented")  # a bundle bundles nothing
        if dotted == "train_gpt" or (dotted.startswith("harness") and not PORTABLE.fullmatch(dotted)):
            after = self.stand_ins.index(user) + 1 if user in self.stand_ins else 0
            for stand_in in self.stand_ins[after:]:
                if there in stand_in.defined:
                    return stand_in, there
        source = self.trainer if dotted == "train_gpt" else self.module(dotted)
        if there in source.defined:
            return source, there
        if there in source.internal or there in source.external:
            return self.target_of(source, there)
        raise BundleError(f"{user.name} imports {there} from {source.name}, which has no such name")

    def visit(self, module: Module) -> None:
        """Put it in order, after all that it uses."""
        if module in self.seen:
            return
        self.seen.add(module)
        for name in module.internal:
            target = self.target_of(module, name)
            if not isinstance(target, External):
                self.visit(target[0])
        self.order.append(module)

    def reserve_the_trainers_names(self) -> None:
        trainer = self.trainer
        for name in trainer.defined:
            self.names[trainer, name] = name
        for name in sorted((trainer.internal.keys() | trainer.external.keys()) - trainer.defined):
            self.names.setdefault(self.target_of(trainer, name), name)
        self.taken = trainer.defined | trainer.internal.keys() | trainer.external.keys()

    def name_of(self, target: Target, wish: str) -> str:
        if target not in self.names:
            while wish in self.taken:
                wish += "_"
            self.taken.add(wish)
            self.names[target] = wish
        return self.names[target]

    def bundled_name(self, module: Module, name: str) -> str:
        """For a global name of any module but the trainer."""
        if name in module.defined:
            return self.name_of((module, name), name)
        if name in module.internal or name in module.external:
            return self.name_of(self.target_of(module, name), name)
        if hasattr(builtins, name) and name in self.taken:
            return self.name_of(External("builtins", name), name)
        return name

    def renamed_lines(self, module: Module) -> list[str]:
        places: list[tuple[int, int, str]] = []  # a line, the byte in it from which to look, and a name
        for node in global_uses(module.top_level, set(), set()):
            names = node.names if isinstance(node, ast.Global) else [node.id]
            places += [(node.lineno, node.col_offset, name) for name in names]
        for part in module.top_level:
            if isinstance(part, ast.FunctionDef | ast.ClassDef):
                places.append((part.lineno, part.col_offset, part.name))

        new_names = {name: self.bundled_name(module, name) for _, _, name in sorted(places)}
        lines = list(module.lines)
        for number, offset, name in sorted(places, reverse=True):
            if new_names[name] != name:
                line = lines[number - 1].encode()
                rest = re.sub(rf"\b{name}\b", new_names[name], line[offset:].decode(), count=1)
                lines[number - 1] = line[:offset].decode() + rest
        return lines

    def part_of(self, module: Module) -> str:
        """Without its imports. Its docstring's first line becomes a comment."""
        imports = [node for node in module.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        start = (imports[-1].end_lineno or 0) if imports else 0
        end = len(module.lines) if module is self.main else module.last_guard()
        lines = self.renamed_lines(module)
        summary = (ast.get_docstring(module.tree) or "").partition("\n")[0]
        return part(module.kind, module.name, start, [f"# {summary}", *lines[start:end]])

    def trainer_lines(self) -> list[str]:
        trainer = self.trainer
        lines = list(trainer.lines)
        for node in trainer.needless:
            first, last = node.lineno - 1, (node.end_lineno or 0) - 1
            indent = lines[first][: node.col_offset]
            after = lines[last].encode()[node.end_col_offset :].strip()
            if indent.strip() or after[:1] not in (b"", b"#"):
                raise BundleError(f"{trainer.name}, line {node.lineno}: give this import a line of its own")

            statements = ["pass"] if indent else []
            for alias in node.names if node.module != "__future__" else ():
                name = alias.asname or alias.name
                bundled = self.name_of(self.target_of(trainer, name), alias.name)
                if bundled != name:
                    statements.append(f"{name} = {bundled}")
            lines[first : last + 1] = [SET_ASIDE + line for line in lines[first : last + 1]]
            if statements:
                lines[first] = f"{indent}{'; '.join(statements)}  {lines[first]}"

        for number, line in enumerate(lines if self.stand_ins else ()):
            if line.strip() == "import s3_files":  # that module lay beside an older trainer
                reader = self.bundled_name(self.stand_ins[0], "S3_FILES")
                lines[number] = f"{line.removesuffix(line.lstrip())}s3_files = {reader}  {SET_ASIDE}{line}"
        return lines

    def imports(self, from_standard_library: bool) -> list[str]:
        """Call this once every name has been given. The trainer makes its own."""
        others = [module for module in self.order if module is not self.trainer]
        wanted = {external for module in others for external in module.external.values()}
        lines = set()
        for target, name in self.names.items():
            is_needed = isinstance(target, External) and (target in wanted or target.module == "builtins")
            if isinstance(target, External) and is_needed:
                lines.add(target.statement(name))
        for submodule in {submodule for module in others for submodule in module.submodules}:
            is_free = self.names.get(External(package := submodule.partition(".")[0])) == package
            lines.add(f"import {submodule}" if is_free else f"import {submodule} as _{submodule.replace('.', '_')}")

        def is_standard(line: str) -> bool:
            return line.split()[1].partition(".")[0] in sys.stdlib_module_names

        chosen = [line for line in lines if is_standard(line) == from_standard_library]
        return sorted(chosen, key=lambda line: (line.startswith("from"), line))

    def recipes(self) -> str:
        name = self.bundled_name(self.module("harness.recipes"), "BUNDLED_RECIPES")
        lines = []
        for path in sorted(self.recipe_folder.glob("*.toml")):
            try:
                text = path.read_text("utf-8-sig")
            except UnicodeError:
                raise BundleError(f"the recipe {path} is not in UTF-8: save it as that") from None
            lines += [f"{name}[{path.stem!r}] = (", *(f"    {line!r}" for line in text.splitlines(True) or [""]), ")"]
        return part("recipes", "train/recipes", 1, lines)

    def for_helper_modules(self) -> list[str]:
        """A module beside the trainer may import the harness too, and must get this one."""
        public = self.module("harness")
        targets = {name: self.target_of(public, name) for name in public.internal}
        members = [f"    {name}={self.names[target]}," for name, target in targets.items() if target in self.names]
        modules = self.name_of(External("sys"), "sys")
        types = self.name_of(External("types"), "types")
        return [
            f'{modules}.modules.setdefault("harness", {types}.SimpleNamespace(',
            "    __spec__=None,",
            *members,
            "))",
        ]

    def text(self, place: str, has_helpers: bool) -> str:
        trainer = self.trainer
        origins, *others = [module for module in self.order if module is not trainer]
        before_trainer = self.order[1 : self.order.index(trainer)]
        parts = {module: self.part_of(module) for module in (origins, *others)}
        recipes = self.recipes()
        lines = self.trainer_lines()
        setting_up = self.for_helper_modules() if has_helpers and not self.stand_ins else []
        if place:
            setting_up.append(f"__file__ = {self.bundled_name(origins, 'take_place')}({place!r})")

        harness = parts[origins] + part("imports", "packages", 1, self.imports(from_standard_library=False))
        harness += "".join(parts[module] for module in before_trainer)
        guard = trainer.last_guard()
        return "".join(
            [
                OPENING.format(name=json.dumps(trainer.name)[1:-1], imports="\n".join(self.imports(True))),
                harness,
                part("digest", "of the harness", 1, [HARNESS_DIGEST + digest_of(harness)]),
                "" if self.stand_ins else recipes,
                part("place", "of the trainer", 1, setting_up) if setting_up else "",
                part("trainer", trainer.name, 1, lines[:guard], padding=""),
                *(parts[module] for module in others if module not in before_trainer and module is not self.main),
                recipes if self.stand_ins else "",
                parts.get(self.main, ""),
                part("trainer", trainer.name, guard + 1, lines[guard:], padding=""),
            ]
        )


OPENING = '''"""{name}, with all that it needs beside torch, numpy and safetensors.

All that decides the numbers is in the trainer's own part, near the end: search for "==== trainer".
"""

from __future__ import annotations

import os as _os

if __name__ == "__main__":
    _os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # see the trainer; torch reads it as it loads

{imports}

'''


def part(kind: str, name: str, first_line: int, lines: Sequence[str], padding: str = "\n\n") -> str:
    return f"# ==== {kind}: {name}, from line {first_line} ====\n" + "".join(f"{line}\n" for line in lines) + padding


def trainer_within(bundle: str) -> str:
    """The trainer's own text, as it was before it was bundled, with any edits since."""
    pieces = HEADING.split(re.sub(rf"(?m)^{SEAL}.*\n?", "", bundle))[1:]
    own = "".join(text for kind, text in zip(pieces[::4], pieces[3::4], strict=True) if kind == "trainer")
    return re.sub(rf"(?m)^(?:[ \t]*(?:pass|\w+ = \w+)(?:; \w+ = \w+)*  )?{SET_ASIDE}", "", own)


def place_in(bundle: str) -> str:
    found = PLACE.search(bundle)
    return ast.literal_eval(found[1]) if found else ""


def place_of(trainer: Path) -> str:
    """Where a trainer lay among the modules that it imports, as an absolute path; empty if a bundle has no place."""
    text = read_code(trainer)
    if not HEADING.search(text):
        return str(trainer.absolute())
    place = place_in(text)
    candidates = [folder / place for folder in trainer.absolute().parents[:3]] if place else []  # as take_place looks
    return next((str(path) for path in candidates if path.parent.is_dir()), "")


def has_program(trainer: Path, program: str) -> bool:
    return any(found[2] == f"train/programs/{program}.py" for found in HEADING.finditer(read_code(trainer)))


def refuse_unseen_start(trainer: Module, program: str) -> None:
    """A program, or an older copy's adapter, takes the class Trainer and never reaches the copy's last lines."""
    version = trainer.stored_format()
    statements = trainer.starting_statements()
    if version == 1 and program == "benchmark":
        raise BundleError(f"{trainer.name} is from the first release, which has no fast paths to try: use a new copy")
    if version and not program and statements != OLDER_STARTS[version]:
        raise BundleError(
            f"{trainer.name} is edited where it starts, in its last lines, and a job would not see that: "
            "make the edit in its class Trainer, or at the top of the file"
        )
    if program and not version and statements[-1:] != ["start(Trainer)"]:
        raise BundleError(
            f"{trainer.name} does not end with start(Trainer), and this job is built on that class: make the edit there"
        )


def refuse_edited_harness(bundle: str, path: Path) -> None:
    """A program is joined with a bundle's trainer and with today's harness, which would lose such an edit."""
    start = HEADING.search(bundle)
    harness, _, rest = bundle[start.start() if start else 0 :].partition("# ==== digest: ")
    if HARNESS_DIGEST + digest_of(harness) not in rest:
        raise BundleError(
            f"{path} is edited outside its trainer's part, and this job would not see that: "
            "make the edit in train/harness/, and undo it there"
        )


def standing_of(trainer: Path) -> dict[str, Any]:
    """Which version of the shipped trainer a copy came from, and whether it has been edited since."""
    text = read_code(trainer)
    is_bundle = bool(HEADING.search(text))
    own = trainer_within(text) if is_bundle else text
    return {
        "version": stamp_in(own),
        "shipped_version": stamp_in(read_code(SHIPPED_TRAINER)),
        "is_edited": stamp_in(own) != version_of(own),
        "is_bundle": is_bundle,
        "older_format": Module("trainer", str(trainer), own).stored_format(),
    }


def make_bundle(trainer: Path, program: str = "", name: str = "", place: str = "") -> str:
    """A trainer that is a bundle already stays as it is, unless a program must join it.

    program  a file of train/programs/, by its stem, to run on the trainer
    name     the trainer's path in tracebacks
    place    where it lay in its project, from the run folder, if it imports modules from beside it
    """
    text = read_code(trainer)
    if not name:
        is_within = trainer.absolute().is_relative_to(TRAIN.parent)
        name = trainer.absolute().relative_to(TRAIN.parent).as_posix() if is_within else trainer.name
    if HEADING.search(text):
        if not program:
            return text
        refuse_edited_harness(text, trainer)
        name = next((found[2] for found in HEADING.finditer(text) if found[1] == "trainer"), name)
        place = place or place_in(text)
        text = trainer_within(text)

    module = Module("trainer", re.sub(r"[^\S ]", " ", name), text)
    if not module.internal and not module.stored_format():
        raise BundleError(f"{name} imports nothing from the harness: give a copy of train/train_gpt.py")
    packages = {ast.unparse(node).split()[1].partition(".")[0] for node in imports_in(module.tree)}
    has_helpers = bool(packages - {*sys.stdlib_module_names, *FOR_TRAINERS, "torch", "numpy", "safetensors"})
    refuse_unseen_start(module, program)
    recipes = TRAIN / "recipes"
    if module.stored_format() and trainer.with_name("recipes").joinpath("tiny.toml").exists():
        recipes = trainer.with_name("recipes")  # an older copy takes those beside it
    bundle = Bundler(module, program, recipes).text(place, has_helpers)
    return f"{bundle}{SEAL}{digest_of(bundle)}\n" if stamp_in(text) == version_of(text) else bundle


def program_among(files: Sequence[Path]) -> str:
    """The last of these that is a file of train/programs/, by its stem; empty if none is."""
    return "".join([path.stem for path in files if path.parent == TRAIN / "programs"][-1:])


def main() -> None:
    if sys.argv[1:] == ["--stamp"]:
        text = read_code(SHIPPED_TRAINER)
        SHIPPED_TRAINER.write_text(STAMP.sub(f"# Version: {version_of(text)}\n", text), "utf-8")
        return
    request = json.load(sys.stdin)
    trainer = Path(request.pop("trainer", SHIPPED_TRAINER))
    try:
        bundle = make_bundle(trainer, **request)
        answer = {"bundle": bundle, "place": place_in(bundle)} | standing_of(trainer)
    except (BundleError, OSError) as error:
        answer = {"error": str(error)}
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
