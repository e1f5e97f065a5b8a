"""An edit must not be switched by an environment variable. No run records it, so a resume or `eval` would miss it."""

from __future__ import annotations

import os
import re
from typing import Any

from harness.code_scan import names_in_own_code
from harness.variables import is_stray

# Ours, which are recorded if they set a field; those that launchers, libraries and shells set; and secrets.
NO_SWITCH = re.compile(
    r"(SLOWRUN|SLURMD?|CUDA|NCCL|GLOO|G?OMP|MKL|TRITON|WANDB|HF|TIKTOKEN|AWS|RAY|XDG)_.*"
    r"|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|(PY)?TORCH.*|PYTHON.*|USER|LOGNAME|HOSTNAME|PATH|LANG|TERM|CC|NETRC|.*_(SECRET|PASSWORD|URL|WEBHOOK)"
)
SHORTEST_CREDENTIAL = 16  # characters. A shorter value is a setting, as in MASK_TOKEN=3


def variables_named_by(names: frozenset[str]) -> list[str]:
    """Those that are set. A name that ends in an underscore stands for all that it begins."""
    named = {name[1:] for name in names if name.startswith("$")}
    prefixes = tuple(name for name in named if name.endswith("_"))
    return sorted(name for name in os.environ if name in named or name.startswith(prefixes))


def is_a_switch(name: str) -> bool:
    """One that names a folder is a place, unless that holds a model, such as a teacher."""
    value = os.environ[name]
    is_a_credential = name.endswith(("_TOKEN", "_KEY")) and len(value) >= SHORTEST_CREDENTIAL
    is_a_place = os.path.isdir(value) and not os.path.exists(f"{value}/model.safetensors")
    return not (NO_SWITCH.fullmatch(name) or is_a_credential or is_a_place)


def is_named_outright(name: str, names: frozenset[str]) -> bool:
    """Whole, or after our prefix. A copy from before the harness has the prefix alone, to read its fields."""
    return f"${name}" in names or f"${name.removeprefix('SLOWRUN_')}" in names


def problem_with_variables(trainer_class: Any) -> str:
    names = names_in_own_code(trainer_class)
    for name in variables_named_by(names):
        if is_a_switch(name) or (is_stray(name, trainer_class.config_class) and is_named_outright(name, names)):
            return (
                f"it reads the environment variable {name}, which is set. No run records that, so a resume, `eval` and "
                f"`compare` would miss it. Make it a field of Config, and set that with a flag; or unset {name}"
            )
    return ""
