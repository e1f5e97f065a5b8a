"""What is known of GPU models (slurm/gpus.toml), and which ones this machine has."""

from __future__ import annotations

import functools
import os
import re
import subprocess
from dataclasses import dataclass, replace

from ..files import read_toml
from ..paths import ROOT


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: float = 8.0
    memory_gb: float = 0  # 0: unknown, as is an unknown model's rate
    tflops: float = 0
    per_node: int = 8

    @property
    def is_known(self) -> bool:
        return self.tflops > 0

    @property
    def is_slice(self) -> bool:
        """A part of a GPU under MIG. NCCL cannot join several."""
        return bool(re.search(r"[0-9]g\.[0-9]+gb", self.name))

    def runs(self, cuda: str | None) -> bool:
        """Whether a torch built for this CUDA version has kernels for it."""
        if not cuda:
            return False
        if self.capability < 7.5:
            return float(cuda) <= 12.6
        if self.capability >= 10:
            return float(cuda) >= 12.8
        return True


@functools.cache
def catalogue() -> dict[str, Gpu]:
    return {name: Gpu(name, **facts) for name, facts in read_toml(ROOT / "slurm/gpus.toml").items()}


def model_of(name: str) -> Gpu | None:
    for key, gpu in catalogue().items():
        if re.search(rf"(?<![a-z0-9]){key}(?![a-z0-9])", name):
            return gpu
    return None


def stated_memory(name: str) -> float | None:
    """The GiB that CUDA will report, if the name has a size: as in v100-32g, or the last one in h100_80gb_1g.10gb."""
    found = re.search(r"(?<![a-z0-9])([0-9]{1,3}) ?gb?$|([0-9]{1,3})gb(?!.*gb)", name)
    return 0.99 * int(found[1] or found[2]) if found else None


def identify(name: str) -> Gpu:
    """The model behind a site's name for it, such as nvidia_a100-sxm4-80gb, under that name."""
    model = model_of(name.lower()) or Gpu(name)
    return replace(model, name=name, memory_gb=stated_memory(name.lower()) or model.memory_gb)


def nvidia_smi(*arguments: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def parse_gpu(line: str) -> Gpu:
    name, megabytes, capability = (part.strip() for part in line.rsplit(",", 2))
    gpu = replace(identify(name), capability=float(capability))
    if megabytes.isdigit():  # a GPU that shares the host's memory has [N/A]
        gpu = replace(gpu, memory_gb=int(megabytes) / 1024)
    return gpu


def on_this_machine() -> list[Gpu]:
    listing = nvidia_smi("--query-gpu=name,memory.total,compute_cap", "--format=csv,noheader,nounits")
    found = [parse_gpu(line) for line in listing.splitlines()]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return found
    entries = [entry for entry in visible.split(",") if entry not in ("", "-1")]
    # An entry is an index or a UUID. For a UUID, the first GPU stands in.
    indices = [int(entry) if entry.isdigit() else 0 for entry in entries[: len(found)]]
    return [found[index % len(found)] for index in indices]


def driver_cuda() -> float | None:
    found = re.search(r"CUDA Version: *([0-9]+\.[0-9]+)", nvidia_smi())
    return float(found[1]) if found else None
