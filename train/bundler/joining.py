"""Lay modules end to end in one namespace.

The trainer's text is kept as it is, line for line, except that its imports of the harness become comments. If the
trainer and another module use the same global name, the other module's is renamed.
"""

from __future__ import annotations

import ast
import builtins
import json
import re
import sys
from pathlib import Path

from bundler.files import TRAIN, BundleError, digest_of, read_code
from bundler.modules import External, Module
from bundler.parts import HARNESS_DIGEST, SET_ASIDE, part
from bundler.scopes import global_uses

# A trainer from before the harness can use only these modules of it. For the others it has code of its own, and older/
# gives it the few names that it lacks.
PORTABLE = re.compile(
    r"harness\.(entry|program|describe|codec|gpt2_files|recipes|files|helpers|hooks|saved_files|s3|origins|"
    r"consent|fixed_weights|forks|fork_code|fork_start|fork_description|kept_checkpoints|rebuilding|"
    r"answers|corpora|data_faults|echoes|filler|leaks|letters|overlap|repeats|reply_leaks|shared_data|trained_on|"
    r"window_leaks|manifests|mixtures|padding|repeated_flags|samples|splits|surveys|tracks|variables|self_check\..*)"
)

Target = tuple[Module, str] | External  # what a global name stands for


OPENING = '''"""{name}, with all that it needs beside torch, numpy and safetensors.

All that decides the numbers is in the trainer's own part, near the end: search for "==== trainer".
"""

from __future__ import annotations

import os as _os

if __name__ == "__main__":
    _os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # see the trainer; torch reads it as it loads

{imports}

'''


class Bundler:
    def __init__(self, trainer: Module, program: str, recipe_folder: Path = TRAIN / "recipes") -> None:
        self.trainer = trainer
        self.recipe_folder = recipe_folder
        self.modules: dict[str, Module] = {}
        # What stands in for the harness and the trainer, if that is an older copy. Each sees only those after it.
        self.stand_ins: list[Module] = []
        version = trainer.stored_format()
        if version:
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
        """Follow one of a module's imported names to where it is defined."""
        if name not in user.internal:
            return user.external[name]
        dotted, there = user.internal[name]  # the module that it comes from, and its name in that module
        if dotted.startswith("bundler."):
            return External("builtins", "NotImplemented")  # a bundle bundles nothing
        may_have_stand_in = dotted == "train_gpt" or (dotted.startswith("harness") and not PORTABLE.fullmatch(dotted))
        if may_have_stand_in:
            stand_ins = self.stand_ins
            if user in stand_ins:
                stand_ins = stand_ins[stand_ins.index(user) + 1 :]
            for stand_in in stand_ins:
                if there in stand_in.defined:
                    return stand_in, there
        source = self.trainer if dotted == "train_gpt" else self.module(dotted)
        if there in source.defined:
            return source, there
        if there in source.internal or there in source.external:
            return self.target_of(source, there)
        raise BundleError(f"{user.name} imports {there} from {source.name}, which has no such name")

    def visit(self, module: Module) -> None:
        """Add a module to self.order, after all the modules that it uses."""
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
        imported = trainer.internal.keys() | trainer.external.keys()
        for name in sorted(imported - trainer.defined):
            self.names.setdefault(self.target_of(trainer, name), name)
        self.taken = trainer.defined | imported

    def name_of(self, target: Target, wish: str) -> str:
        """A target's name in the bundle. A new one gets `wish`, with underscores added until that is free."""
        if target not in self.names:
            while wish in self.taken:
                wish += "_"
            self.taken.add(wish)
            self.names[target] = wish
        return self.names[target]

    def bundled_name(self, module: Module, name: str) -> str:
        """What a global name of any module but the trainer is called in the bundle."""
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
        for definition in module.top_level:
            if isinstance(definition, ast.FunctionDef | ast.ClassDef):
                places.append((definition.lineno, definition.col_offset, definition.name))

        new_names = {name: self.bundled_name(module, name) for _, _, name in sorted(places)}
        lines = list(module.lines)
        # From the end backwards, so that a longer name does not move the places that are still to come.
        for number, offset, name in sorted(places, reverse=True):
            if new_names[name] == name:
                continue
            line = lines[number - 1].encode()  # ast counts columns in bytes of UTF-8
            before = line[:offset].decode()
            rest = line[offset:].decode()
            lines[number - 1] = before + re.sub(rf"\b{name}\b", new_names[name], rest, count=1)
        return lines

    def part_of(self, module: Module) -> str:
        """A module's text in the bundle, without its imports. Its docstring's first line becomes a comment."""
        imports = [node for node in module.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        start = 0
        if imports:
            start = imports[-1].end_lineno or 0
        end = len(module.lines) if module is self.main else module.last_guard()
        lines = self.renamed_lines(module)
        docstring = ast.get_docstring(module.tree) or ""
        summary = docstring.partition("\n")[0]
        return part(module.kind, module.name, start, [f"# {summary}", *lines[start:end]])

    def aliases_for(self, node: ast.ImportFrom) -> list[str]:
        """Assignments that replace one of the trainer's imports, for the names that differ in the bundle."""
        if node.module == "__future__":
            return []
        statements = []
        for alias in node.names:
            name = alias.asname or alias.name
            target = self.target_of(self.trainer, name)
            bundled = self.name_of(target, alias.name)
            if bundled != name:
                statements.append(f"{name} = {bundled}")
        return statements

    def trainer_lines(self) -> list[str]:
        trainer = self.trainer
        lines = list(trainer.lines)
        for node in trainer.needless:
            first = node.lineno - 1
            last = (node.end_lineno or 0) - 1
            indent = lines[first][: node.col_offset]
            after = lines[last].encode()[node.end_col_offset :].strip()
            if indent.strip() or after[:1] not in (b"", b"#"):
                raise BundleError(f"{trainer.name}, line {node.lineno}: give this import a line of its own")

            statements = ["pass"] if indent else []  # the import may be all that its block holds
            statements += self.aliases_for(node)
            lines[first : last + 1] = [SET_ASIDE + line for line in lines[first : last + 1]]
            if statements:
                lines[first] = f"{indent}{'; '.join(statements)}  {lines[first]}"

        for number, line in enumerate(lines):
            if self.stand_ins and line.strip() == "import s3_files":  # that module lay beside an older trainer
                reader = self.bundled_name(self.stand_ins[0], "S3_FILES")
                indent = line.removesuffix(line.lstrip())
                lines[number] = f"{indent}s3_files = {reader}  {SET_ASIDE}{line}"
        return lines

    def imports(self, from_standard_library: bool) -> list[str]:
        """The import statements of all modules but the trainer. Call this once every name has been given."""
        wanted: set[External] = set()
        submodules: set[str] = set()
        for module in self.order:
            if module is not self.trainer:
                wanted.update(module.external.values())
                submodules.update(module.submodules)

        lines = set()
        for target, name in self.names.items():
            if isinstance(target, External) and (target in wanted or target.module == "builtins"):
                lines.add(target.statement(name))
        for submodule in submodules:
            package = submodule.partition(".")[0]
            if self.names.get(External(package)) == package:
                lines.add(f"import {submodule}")
            else:  # a plain import would bind the package's name, which may mean something else here
                lines.add(f"import {submodule} as _{submodule.replace('.', '_')}")

        def is_standard(line: str) -> bool:
            dotted = line.split()[1]
            return dotted.partition(".")[0] in sys.stdlib_module_names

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
            lines.append(f"{name}[{path.stem!r}] = (")
            for line in text.splitlines(keepends=True) or [""]:
                lines.append(f"    {line!r}")
            lines.append(")")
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
        setting_up = []
        if has_helpers and not self.stand_ins:
            setting_up = self.for_helper_modules()
        if place:
            take_place = self.bundled_name(origins, "take_place")
            setting_up.append(f"__file__ = {take_place}({place!r})")

        harness = parts[origins] + part("imports", "packages", 1, self.imports(from_standard_library=False))
        harness += "".join(parts[module] for module in before_trainer)
        trainer_name = json.dumps(trainer.name)[1:-1]  # escaped, since it goes into a docstring
        standard_imports = "\n".join(self.imports(from_standard_library=True))
        guard = trainer.last_guard()

        pieces = [
            OPENING.format(name=trainer_name, imports=standard_imports),
            harness,
            part("digest", "of the harness", 1, [HARNESS_DIGEST + digest_of(harness)]),
        ]
        if not self.stand_ins:
            pieces.append(recipes)
        if setting_up:
            pieces.append(part("place", "of the trainer", 1, setting_up))
        pieces.append(part("trainer", trainer.name, 1, lines[:guard], padding=""))
        for module in others:
            if module not in before_trainer and module is not self.main:
                pieces.append(parts[module])
        if self.stand_ins:
            pieces.append(recipes)
        pieces.append(parts.get(self.main, ""))
        # The trainer's closing `if __name__ == "__main__"` comes last, when everything is defined.
        pieces.append(part("trainer", trainer.name, guard + 1, lines[guard:], padding=""))
        return "".join(pieces)
