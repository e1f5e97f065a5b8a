"""Which build of torch suits the GPUs that jobs will meet."""

from __future__ import annotations

from ..errors import UserError

TORCH = "2.13.0"


def choose_build(capabilities: list[float], driver: float | None) -> tuple[str, str]:
    """The torch version and build for these GPUs and this driver's CUDA version.

    cu126 runs from P100 to H200 on any 12.x driver. Blackwell needs cu130 and its driver, or an older torch's cu128.
    """
    if not capabilities:
        return TORCH, "cpu"
    if driver and driver < 12:
        raise UserError(f"a driver for CUDA {driver} is too old for torch 2.10 and later: ask for a newer one")
    has_blackwell = max(capabilities) >= 10
    if has_blackwell and driver and driver < 13:
        return "2.11.0", "cu128"
    if has_blackwell:
        return TORCH, "cu130"
    if driver and driver >= 13 and min(capabilities) >= 7.5:
        return TORCH, "cu130"
    return TORCH, "cu126"
