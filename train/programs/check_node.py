"""Check a compute node in under a minute: driver against torch build, compiler, internet and all-reduce.

bash submit.sh doctor --node
"""

from __future__ import annotations

import os
import subprocess
import urllib.error
import urllib.request
from collections.abc import Iterator

import torch

from harness.errors import UserError
from harness.kernel_choice import obstacle_to
from harness.kernels import Kernels
from harness.launching import launch
from harness.ranks import World, device_name, node_name
from train_gpt import Config


def driver_version() -> str:
    try:
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "none"


def reaches_hub() -> bool:
    try:
        urllib.request.urlopen(os.environ.get("HF_ENDPOINT", "https://huggingface.co"), timeout=5).close()
    except urllib.error.HTTPError:
        return True
    except OSError:
        return False
    return True


def findings(world: World) -> Iterator[tuple[str, str]]:
    """Each check's verdict (ok, warn or FAIL), and what it found."""
    build = f"torch {torch.__version__} on {device_name(world.device)}, driver {driver_version()}"
    try:
        x = torch.ones(8, 8, device=world.device)
        (x @ x).sum().item()
    except RuntimeError as error:
        yield "FAIL", f"{build}: {str(error).splitlines()[0]}. Fix: GPU_TYPE=... bash setup_env.sh"
        return
    yield "ok", build

    if obstacle := obstacle_to(Kernels(compile=True), Config(), world.device):
        yield "warn", f"torch.compile: {obstacle}; training will be slower"
    else:
        yield "ok", "torch.compile works"

    if os.environ.get("SLOWRUN_INTERNET") == "0":
        yield "ok", "internet: not tried, as the site profile says that there is none"
    elif reaches_hub():
        yield "ok", "internet: the dataset hub answers"
    else:
        yield "warn", "internet: the dataset hub does not answer. Fix: `internet = false` in the site profile"

    if world.sum(torch.ones(1, device=world.device)).item() == world.size:
        yield "ok", f"all-reduce among {world.size} rank(s)"
    else:
        yield "FAIL", "all-reduce gave a wrong sum. Fix: tell the administrators, and try NCCL_P2P_DISABLE=1"


def check_node(cfg: Config, world: World) -> None:
    for verdict, text in findings(world):
        if verdict == "FAIL":
            raise UserError(f"{node_name()}: {text}")
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"{verdict:<5} {node_name()}: {text}", flush=True)


def main() -> None:
    launch(check_node, Config)
