"""A machine with stub GPUs: a CUDA build of torch in its own folder, the stub, and the variables that join them."""

from __future__ import annotations

import fcntl
import hashlib
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launch.environment import builds, installer

HERE = Path(__file__).resolve().parent
PACKAGES = ("numpy", "pyyaml", "safetensors", "setuptools", "tiktoken")  # what a job needs beside torch
# Versions and messages are left to the real libraries.
NOT_STUBBED = r"GetVersion|CudartVersion|GetProperty|Error(String|Name)"
NVIDIA_SMI = """#!/bin/sh
case "$*" in
    --query-gpu=name,memory.total,compute_cap*)
        for _ in 0 1 2 3 4 5 6 7; do
            echo "$STUB_NAME, $STUB_MEMORY_MIB, $((STUB_CAPABILITY / 10)).$((STUB_CAPABILITY % 10))"
        done ;;
    "") echo "CUDA Version: 13.0" ;;
    *) exit 1 ;;
esac
"""


class StubError(Exception):
    """Why there can be no rehearsal, or why one failed."""


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # as in sm_90
    memory_mib: int
    shared_bytes: int  # the most that one block may ask for
    taken_mib: int = 2048  # by the context, NCCL and other processes


CARDS = {
    "t4": Card("Stub T4", 75, 14912, 65536, taken_mib=512),
    "a100": Card("Stub A100 80GB", 80, 81154, 166912),
    "l40s": Card("Stub L40S", 89, 45490, 101376),
    "h100": Card("Stub H100", 90, 81079, 232448),
    "b200": Card("Stub B200", 100, 182632, 232448),
    "rtx_pro_6000": Card("Stub RTX PRO 6000", 120, 97250, 101376),
}


def output_of(*command: str | Path) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise StubError(f"{' '.join(map(str, command))[:200]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def check_host() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise StubError("the rehearsal needs Linux, as CUDA builds of torch exist for nothing else that we support")
    for program in ("gcc", "nm"):
        if not shutil.which(program):
            raise StubError(f"the rehearsal needs {program}: install gcc, or load its module")


class Machine:
    """Everything is kept in `folder`. Never share its caches with a real GPU: they hold made-up timings."""

    def __init__(self, folder: Path, torch: str = builds.TORCH, extras: Sequence[str] = ()) -> None:
        """`extras` are attention packages, as EXTRAS names them."""
        self.torch = torch
        self.extras = sorted(extras)
        self.folder = folder.absolute() / "-".join(["torch", torch, *self.extras])
        self.env_path = self.folder / "env"
        self.python = self.env_path / "bin/python3"
        self.library = self.folder / "stub/libcuda.so.1"

    @property
    def site_packages(self) -> Path:
        return next(self.env_path.glob("lib/python3*/site-packages"))

    def prepare(self) -> Machine:
        """Install and build what is missing. Several processes may call this at once."""
        check_host()
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.install()
            self.build()
        return self

    def install(self) -> None:
        groups = installer.requirement_groups()
        # With ===, a wheel such as 2.13.0+cpu does not count. PyPI's own is the CUDA 13 build.
        wanted = [f"torch==={self.torch}", *PACKAGES, *(line for extra in self.extras for line in groups[extra])]
        record = self.folder / "installed.txt"
        if record.exists() and record.read_text().splitlines() == wanted:
            return
        print(f"installing a CUDA build of torch {self.torch} in {self.env_path}; it takes 6 GB", file=sys.stderr)
        output_of(sys.executable, "-m", "venv", "--clear", self.env_path)
        output_of(self.python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-cache-dir", *wanted)
        if not (self.site_packages / "nvidia/cu13").is_dir():
            raise StubError(f"torch {self.torch} is not built for CUDA 13, which the stub needs: take 2.11 or later")
        # Python reads this at its start, so the ranks and trials of an unchanged job get it too.
        (self.site_packages / "gpu_stub.pth").write_text("import gpu_stub_settings\n")
        record.write_text("\n".join(wanted))

    def do_nothing_functions(self) -> str:
        """C for every call that torch or Triton can make. Being weak, each gives way to one that c/ has."""
        site = self.site_packages
        libraries = [site / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
        needed = output_of("nm", "--dynamic", "--undefined-only", *libraries)
        names = set(re.findall(r"\b(?:__cuda|cuda|cublas|cudnn|nccl)[A-Z]\w+", needed))
        for name in re.findall(r"CUDAAPI (cu\w+)", (site / "nvidia/cu13/include/cuda.h").read_text()):
            names |= {name, f"{name}_v2"}
        stubbed = sorted(name for name in names if not re.search(NOT_STUBBED, name))
        return "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in stubbed)

    def build(self) -> None:
        sources = [*sorted(HERE.glob("c/*")), HERE / "machine.py", HERE / "inductor_settings.py"]
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
        folder = self.library.parent
        record = folder / "sources.sha256"
        if record.exists() and record.read_text() == digest:
            return
        site = self.site_packages
        folder.mkdir(exist_ok=True)
        shutil.copyfile(HERE / "inductor_settings.py", site / "gpu_stub_settings.py")
        (folder / "nvidia-smi").write_text(NVIDIA_SMI)
        (folder / "nvidia-smi").chmod(0o755)
        (folder / "do_nothing.c").write_text(self.do_nothing_functions())

        headers = [f"-I{site}/nvidia/cu13/include", f"-I{site}/triton/backends/nvidia/include"]
        # What the stub does not define, such as a version, is then found through it in the real library.
        real = [site / "nvidia/cu13/lib/libcudart.so.13", site / "nvidia/cudnn/lib/libcudnn.so.9"]
        linking = ["-Wl,-soname,libcuda.so.1,--no-as-needed", *(f"-Wl,-rpath,{path.parent}" for path in real)]
        fresh = folder / "fresh.so"  # a running process may have the old one mapped
        c_files = [*sorted(HERE.glob("c/*.c")), folder / "do_nothing.c"]
        output_of("gcc", "-O2", "-shared", "-fPIC", *headers, *c_files, *linking, *real, "-ldl", "-o", fresh)
        fresh.replace(self.library)
        record.write_text(digest)

    def caches(self, card: Card) -> Path:
        return self.folder / f"sm_{card.capability}"

    def variables(self, card: Card, path: str) -> dict[str, str]:
        """What puts a process and its children on this card. `path` is the PATH that they would have had."""
        caches = self.caches(card)
        cute_runtime = self.site_packages / "nvidia_cutlass_dsl/cu13/lib/libcute_dsl_runtime.so"
        return {
            "LD_PRELOAD": str(self.library),
            "PATH": f"{self.library.parent}:{path}",
            "STUB_NAME": card.name,
            "STUB_CAPABILITY": str(card.capability),
            "STUB_MEMORY_MIB": str(card.memory_mib),
            "STUB_SHARED_BYTES": str(card.shared_bytes),
            "STUB_TAKEN_MIB": str(card.taken_mib),
            "TRITON_LIBCUDA_PATH": str(self.library.parent),
            "CUTE_DSL_LIBS": f"{self.library}:{cute_runtime}",  # the first that has a function gives it
            "CUTE_DSL_CACHE_DIR": str(caches / "cute"),
            "CUDNN_FRONTEND_COMPILED_CACHE": str(caches / "cudnn"),
            "TRITON_CACHE_DIR": str(caches / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
            "PYTORCH_KERNEL_CACHE_PATH": str(caches),
            "SLOWRUN_CACHE_DIR": str(caches),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "OMP_NUM_THREADS": "1",
            "WANDB_MODE": "disabled",
            "PYTHONFAULTHANDLER": "1",  # reading device memory from the host is a segmentation fault
        }
