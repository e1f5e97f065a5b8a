"""One process among the ranks: its device, the collectives, and a watchdog."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import math
import os
import socket
import threading
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from harness.config import RunConfig
from harness.errors import UserError, leave
from harness.fault_notes import FaultNotes


class NoGpu(UserError):
    cause = "no_gpu"


def node_name() -> str:
    return os.environ.get("SLOWRUN_NODE") or socket.gethostname()


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def capability_of(device: torch.device) -> float:
    if device.type != "cuda":
        return 0.0
    major, minor = torch.cuda.get_device_capability(device)
    return major + minor / 10


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    if device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so that every step would fault all its activations in again."""
    trim_threshold = -1  # mallopt's names for its settings
    mmap_threshold = -3
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**30)


def choose_device(cfg: RunConfig, local_rank: int) -> torch.device:
    found = torch.cuda.device_count()
    if cfg.device == "cpu" or (cfg.device == "auto" and not found):
        return torch.device("cpu")
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    usable = found if torch.cuda.is_available() else 0
    if usable < needed:
        cause = "check nvidia-smi and the job's GPU request" if torch.version.cuda else "this torch is a CPU build"
        raise NoGpu(
            f"asked for {needed} GPU(s) on {node_name()} but torch {torch.__version__} can use {usable}: "
            f"{cause}. Run `bash submit.sh doctor`, or pass --device cpu"
        )
    return torch.device("cuda", local_rank)


class Heartbeat(NamedTuple):
    node: str
    collectives: int  # how many the rank has entered
    number: int


class World:
    """This process among the ranks: the collectives, and a watchdog that names a rank that holds the others up."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        self.device = device
        self.rank = rank
        self.size = size
        self.writes = rank == 0  # whether this process writes the run folder
        self.control: Any = None  # a group between the CPUs, for small messages that must not wait for a GPU

        self.notes = FaultNotes()
        self.meetings = 0  # collectives entered
        self.last_tick = time.monotonic()
        self.patience = math.inf  # seconds without a tick that end the run
        self.longest_wait = math.inf  # the patience while starting, compiling and waiting for the disk
        self.seen: dict[int, tuple[Heartbeat, float]] = {}  # each rank's last heartbeat, and when it came

    @staticmethod
    def join(cfg: RunConfig, notes: FaultNotes | None = None) -> World:
        """Take the place that torchrun gives this process, or be the only rank."""
        rank = int(os.environ.get("RANK", 0))
        size = int(os.environ.get("WORLD_SIZE", 1))
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        world = World(choose_device(cfg, local_rank), rank, size)
        world.writes = rank == 0 or (cfg.mirror and local_rank == 0)
        world.longest_wait = max(3 * cfg.hang_timeout, 300)
        world.patience = world.longest_wait
        if notes:
            world.notes = notes
        if notes and notes.folder and rank == 0:
            pause = min(10, max(0.5, cfg.hang_timeout / 10))
            threading.Thread(target=notes.keep_pulse, args=(lambda: world.patience, pause), daemon=True).start()

        on_gpu = world.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(world.device)
        else:
            keep_freed_memory()
        if size > 1:
            limit = timedelta(seconds=world.patience + 60)  # the watchdog speaks first, as it can name the culprit
            if on_gpu:
                dist.init_process_group("nccl", timeout=limit, device_id=world.device)
            else:
                dist.init_process_group("gloo", timeout=limit)
            world.control = dist.new_group(backend="gloo", timeout=limit)
            threading.Thread(target=world.beat, daemon=True).start()
        threading.Thread(target=world.watch, daemon=True).start()
        return world

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def send(self, x: Tensor) -> Tensor:
        return to_device(x, self.device)

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce, in place."""
        self.tick()
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def share(self, x: Tensor, source: int = 0) -> Tensor:
        """Broadcast, in place."""
        self.tick()
        if self.size > 1:
            dist.broadcast(x, source)
        return x

    def tell(self, value: Any, source: int = 0) -> Any:
        """One rank's value, on every rank. It travels as JSON, so nothing is unpickled."""
        if self.size == 1:
            return value
        text = json.dumps(value).encode()
        size = torch.tensor(len(text))
        dist.broadcast(size, source, group=self.control)
        if self.rank == source:
            buffer = torch.tensor(list(text), dtype=torch.uint8)
        else:
            buffer = torch.empty(int(size), dtype=torch.uint8)
        dist.broadcast(buffer, source, group=self.control)
        return json.loads(buffer.numpy().tobytes())

    def tell_tensor(self, x: Tensor | None) -> Tensor | None:
        """Rank 0's fp32 tensor on the host, on every rank. The others need not know its shape."""
        shape = self.tell(None if x is None else list(x.shape))
        if shape is None:
            return None
        shared = torch.empty(shape) if x is None else x.clone()
        if self.size > 1:
            dist.broadcast(shared, 0, group=self.control)
        return shared

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        self.tick()
        return [self.tell(value, source) for source in range(self.size)]

    def agree(self, *flags: bool) -> list[bool]:
        """Whether any rank has set each flag. It travels between CPUs, so no GPU is waited for."""
        self.tick()
        votes = torch.tensor(flags, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(votes, group=self.control)
        return votes.bool().tolist()

    def tick(self, meeting: bool = True) -> None:
        """Tell the watchdog of progress. Collectives are counted: whoever has entered fewest keeps the rest waiting."""
        if meeting:
            self.meetings += 1
        self.last_tick = time.monotonic()

    def beat(self) -> None:
        """Publish this rank's heartbeat twice a second, and read the others'."""
        with contextlib.suppress(Exception):  # the store has gone, and rank 0's heartbeat with it
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            keys = [f"heartbeat/{rank}" for rank in range(self.size)]
            for number in itertools.count():
                store.set(keys[self.rank], json.dumps(Heartbeat(node_name(), self.meetings, number)))
                for rank, text in enumerate(store.multi_get(keys)):
                    beat = Heartbeat(*json.loads(text))
                    if rank not in self.seen or self.seen[rank][0] != beat:
                        self.seen[rank] = (beat, time.monotonic())
                time.sleep(0.5)

    def culprits(self) -> dict[int, str]:
        """The ranks whose heartbeat has stopped, or else those that the others are waiting for; with their nodes."""
        if self.size == 1:
            return {0: node_name()}
        beats = {rank: beat for rank, (beat, _) in self.seen.items()}
        ranks = [rank for rank, (_, heard) in self.seen.items() if time.monotonic() - heard > 2]
        if self.rank in ranks:  # even our own is missing, so the store has gone
            ranks = [0]
        elif not ranks:
            furthest = max((beat.collectives for beat in beats.values()), default=0)
            ranks = [rank for rank, beat in beats.items() if beat.collectives < furthest]
        return {rank: beats[rank].node for rank in ranks}

    def blame(self) -> tuple[str, list[str]]:
        """The culprits in words, and their nodes."""
        culprits = self.culprits()
        words = ", ".join(f"rank {rank} on {node}" for rank, node in culprits.items())
        return words or "a device or the network", sorted(set(culprits.values()))

    def watch(self) -> None:
        launcher = os.getppid()
        while time.monotonic() - self.last_tick < self.patience:
            if "LOCAL_RANK" in os.environ and os.getppid() != launcher:
                message = f"rank {self.rank} on {node_name()} has lost its launcher"
                self.notes.add("killed", message, [node_name()])
                leave(1, f"error: {message}")
            time.sleep(0.25)
        who, nodes = self.blame()
        message = f"no progress for {self.patience:.0f} s (--hang-timeout): {who} stopped responding"
        self.notes.add("hung", message, nodes)
        leave(1, f"error: {message}")
