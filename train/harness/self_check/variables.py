"""An edit must not be switched by an environment variable. No run records it, so a resume or `eval` would miss it."""

from __future__ import annotations

import os
import re
from typing import Any

from harness.source import names_in_own_code

# Ours, which are recorded; those that launchers, libraries and shells set; and credentials.
NO_SWITCH = re.compile(
    r"(SLOWRUN|SLURMD?|CUDA|NCCL|GLOO|G?OMP|MKL|TRITON|WANDB|HF|TIKTOKEN|AWS|RAY|XDG|MASTER|LOCAL|GROUP|ROLE)_.*"
    r"|(PY)?TORCH.*|PYTHON.*|RANK|WORLD_SIZE|USER|LOGNAME|HOSTNAME|PATH|LANG|TERM|CC|NETRC"
    r"|.*_(TOKEN|KEY|SECRET|PASSWORD|URL|WEBHOOK)"
)


def problem_with_variables(trainer_class: Any) -> str:
    """One that is not set changes nothing, and one that names a folder is a place."""
    read = sorted(name[1:] for name in names_in_own_code(trainer_class) if name.startswith("$"))
    for name in read:
        if name in os.environ and not NO_SWITCH.fullmatch(name) and not os.path.isdir(os.environ[name]):
            return (
                f"it reads the environment variable {name}, which is set. No run records that, so a resume, `eval` and "
                f"`compare` would miss it. Make it a field of Config, and set that with a flag; or unset {name}"
            )
    return ""
