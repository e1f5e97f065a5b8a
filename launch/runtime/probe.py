"""What the ssh backend asks of a host before it starts anything there."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess

from . import network

NEEDED = ["torch", "numpy", "safetensors", "tomllib"]  # the last comes with Python 3.11


def has_torch(python: str) -> bool:
    if not shutil.which(python):
        return False
    check = f"import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, {NEEDED})))"
    return subprocess.run([python, "-c", check], capture_output=True).returncode == 0


def gpu_count() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def ssh_address() -> str:
    """The address of this host on which ssh arrived."""
    words = os.environ.get("SSH_CONNECTION", "").split()  # the client's address and port, then the server's
    return words[2] if len(words) > 2 else ""


def facts(interface: str, pythons: list[str]) -> dict[str, object]:
    fast = interface or network.fast_interface()
    return {
        "interface": fast,
        "address": network.address_of(fast) if fast else ssh_address(),
        "port": network.free_port(),
        "gpus": gpu_count(),
        "python": next(filter(has_torch, map(os.path.expanduser, pythons)), None),
        "runtimes": [name for name in ("docker", "apptainer") if shutil.which(name)],
    }


def listen(address: str, port: int, guests: int) -> None:
    with socket.create_server((address, port)) as server:
        server.settimeout(15 + 2 * guests)
        print("listening", flush=True)
        for _ in range(guests):
            server.accept()[0].close()


def main(argv: list[str]) -> int:
    """facts INTERFACE PYTHON..., listen ADDRESS PORT GUESTS, route PEER, or connect ADDRESS PORT."""
    try:
        if argv[0] == "facts":
            print(json.dumps(facts(argv[1], argv[2:])))
        elif argv[0] == "listen":
            listen(argv[1], int(argv[2]), int(argv[3]))
        elif argv[0] == "route":
            print(network.address_toward(argv[1]) or "")
        else:
            socket.create_connection((argv[1], int(argv[2])), 5).close()
    except OSError as error:
        print(error)
        return 1
    return 0
