"""Two settings of Inductor's for every process on the stub. machine.py installs this file, and Python imports it first.

They have no environment variables, and importing torch here would slow down every helper process. So they are set
when torch imports its configuration.
"""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

CONFIG = "torch._inductor.config"


class Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.benchmark_kernel = True  # type: ignore[attr-defined]  # each kernel then carries a count of its bytes
        module.triton.autotune_pointwise = False  # nothing can be timed here, so compile one block size


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != CONFIG:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        assert spec and spec.origin
        spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder())
