"""Read a Slurm cluster: its nodes, partitions and limits, and the user's accounts."""

from __future__ import annotations

import functools
import getpass
import grp
import math
import os
import re
import shutil
from dataclasses import dataclass

from ...config import gpus
from ...config.sites import CpuPool, GpuPool
from ...errors import UserError
from ...formatting import parse_time, slurm_time
from ...runtime.slurm_job import fields
from .client import ask, once

USUAL_CPUS = 8  # for a job without GPUs, or for each GPU
USUAL_GB_PER_GPU = 32
USABLE_MEMORY = 0.95  # of a node's
GIGABYTES = {"K": 2**-20, "M": 2**-10, "": 2**-10, "G": 1, "T": 2**10, "P": 2**20}


@dataclass(frozen=True)
class Node:
    name: str
    partition: str
    cpus: int
    memory_gb: float  # 0 where Slurm does not count memory
    gpus: dict[str, int]  # by type; "" where they have none
    features: tuple[str, ...]

    def count(self, gpu_type: str) -> int:
        """Of one type, or of all."""
        return self.gpus.get(gpu_type, 0) if gpu_type else sum(self.gpus.values())


@dataclass(frozen=True)
class Limit:
    """A cap on one job, from a partition, a QOS or an association."""

    origin: str
    seconds: int | None
    caps: dict[str, float]  # by Slurm's names: node, cpu, mem (in GB), gres/gpu, gres/gpu:TYPE

    def gpus(self, gpu_type: str) -> int | None:
        caps = [self.caps[key] for key in ("gres/gpu", f"gres/gpu:{gpu_type}") if key in self.caps]
        return int(min(caps)) if caps else None


@dataclass(frozen=True)
class Association:
    """The user's right to use an account, in one partition or in all."""

    account: str
    partition: str
    qos: list[str]
    default_qos: str
    limit: Limit


def parse_node(line: str) -> Node:
    name, partition, cpus, memory, gres, features = line.split("|", 5)
    gres = re.sub(r"\([^)]*\)", "", gres)  # without the sockets, as in gpu:a100:4(S:0,1)
    counts: dict[str, int] = {}
    for kind, count in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(?:no_consume:)?([0-9]+)", gres):
        counts[kind] = counts.get(kind, 0) + int(count)
    megabytes = int(memory.rstrip("+"))
    memory_gb = megabytes / 1024 if megabytes > 1 else 0
    return Node(name, partition, int(cpus.rstrip("+")), memory_gb, counts, tuple(features.split(",")))


def parse_limit(origin: str, wall: str, *lists: str) -> Limit:
    """A cap on a user's or a group's running jobs together is a cap on each one too."""
    caps: dict[str, float] = {}
    for name, number, unit in re.findall(r"([\w/:.-]+)=([0-9.]+)([KMGTP]?)", ",".join(lists)):
        value = float(number)
        if name == "mem":
            value *= GIGABYTES[unit]
        caps[name] = min(value, caps.get(name, value))
    return Limit(origin, parse_time(wall), caps)


def parse_association(account: str, partition: str, qos: str, default_qos: str, *caps: str) -> Association:
    names = [name for name in qos.split(",") if name]
    return Association(account, partition, names, default_qos, parse_limit(f"account {account}", *caps))


def group_id(name: str) -> int:
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        return -1


class Cluster:
    """Each fact is asked for once, and only if it is needed."""

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """A node is listed once for each of its partitions."""
        return [parse_node(line) for line in ask("sinfo", "-ahN", "-o", "%N|%R|%c|%m|%G|%f").splitlines()]

    @functools.cached_property
    def partitions(self) -> dict[str, dict[str, str]]:
        found = map(fields, ask("scontrol", "-ao", "show", "partition").splitlines())
        return {facts["PartitionName"]: facts for facts in found if "PartitionName" in facts}

    @functools.cached_property
    def config(self) -> dict[str, str]:
        return dict(re.findall(r"^(\w+) += (.*)$", ask("scontrol", "show", "config"), re.MULTILINE))

    def array_limit(self) -> int:
        return int(self.config.get("MaxArraySize", 0))

    # Accounting

    def accounting(self, *query: str) -> list[list[str]]:
        if "slurmdbd" not in self.config.get("AccountingStorageType", "") or not shutil.which("sacctmgr"):
            return []
        try:
            listing = once("sacctmgr", "-nP", "show", *query, timeout=20)
        except UserError:  # sbatch still has the last word
            return []
        return [line.split("|") for line in listing.splitlines()]

    @functools.cached_property
    def associations(self) -> list[Association]:
        where = [f"user={getpass.getuser()}", f"cluster={self.config.get('ClusterName', '')}"]
        rows = self.accounting("assoc", *where, "format=account,partition,qos,defaultqos,maxwall,maxtres,grptres")
        return [parse_association(*row) for row in rows]

    @functools.cached_property
    def qos(self) -> dict[str, Limit]:
        rows = self.accounting("qos", "format=name,maxwall,maxtres,maxtrespu,maxtrespa,grptres")
        return {name: parse_limit(f"QOS {name}", *caps) for name, *caps in rows}

    @property
    def accounts(self) -> list[str]:
        return sorted({association.account for association in self.associations})

    @functools.cached_property
    def default_account(self) -> str:
        named = [row[0] for row in self.accounting("user", getpass.getuser(), "format=defaultaccount")]
        return next(iter(named + self.accounts), "")

    def association(self, account: str, partition: str) -> Association | None:
        """The one that a job would run under. One for that partition comes before one for all."""
        account = account.lower() or self.default_account
        for wanted in (partition.lower(), ""):
            for association in self.associations:
                if association.account == account and association.partition == wanted:
                    return association
        return None

    def enforces(self, what: str) -> bool:
        return what in self.config.get("AccountingStorageEnforce", "")

    # Partitions

    def open_to(self, partition: str, account: str) -> bool:
        facts = self.partitions[partition]
        if facts.get("State") != "UP":
            return False
        groups = facts.get("AllowGroups", "ALL").split(",")
        if groups != ["ALL"] and not any(group_id(name) in (os.getgid(), *os.getgroups()) for name in groups):
            return False
        mine = {account.lower()} if account else set(self.accounts)
        if not mine:
            return True
        if facts.get("AllowAccounts", "ALL") != "ALL":
            mine &= set(facts["AllowAccounts"].split(","))
        return bool(mine - set(facts.get("DenyAccounts", "").split(",")))

    def max_seconds(self, partition: str) -> int | None:
        return parse_time(self.partitions[partition].get("MaxTime", ""))

    def time_text(self, partition: str) -> str:
        seconds = self.max_seconds(partition)
        return slurm_time(seconds) if seconds else ""

    def merit(self, partition: str) -> tuple[bool, bool, float]:
        """The default is best, then those least likely to be preempted, then the longest."""
        facts = self.partitions[partition]
        is_default = facts.get("Default") == "YES"
        is_safe = facts.get("PreemptMode", "OFF") == "OFF"
        return is_default, is_safe, self.max_seconds(partition) or math.inf

    def best_first(self, account: str, only: str = "") -> list[str]:
        """The partitions named in `only`, or else all the usable ones."""
        named = [name for name in only.split(",") if name in self.partitions]
        if named:
            return named
        usable = [name for name in self.partitions if self.open_to(name, account)]
        return sorted(usable, key=self.merit, reverse=True)

    # Pools

    def gpu_pool(self, node: Node, kind: str) -> tuple[str, GpuPool]:
        """A GPU_TYPE, and the pool of nodes like this one. Where GPUs have no type, a feature may name their model."""
        feature = ""
        if not kind:
            feature = next((name for name in node.features if gpus.identify(name).is_known), "")
        all_gpus = node.count("")
        memory_per_gpu = min(USUAL_GB_PER_GPU, USABLE_MEMORY * node.memory_gb / all_gpus)
        pool = GpuPool(
            partition=node.partition,
            constraint=feature,
            max_time=self.time_text(node.partition),
            slurm_name=kind,
            per_node=node.gpus[kind],
            cpus_per_gpu=max(1, min(USUAL_CPUS, node.cpus // all_gpus)),
            memory_per_gpu=math.floor(10 * memory_per_gpu) / 10,
        )
        name = re.sub(r"[^\w.+-]", "_", kind or feature or "gpu").lower()
        return name, pool

    def gpu_pools(self, account: str, only: str = "") -> dict[str, GpuPool]:
        """A pool for each GPU type, from the best partition's fullest node. The fastest whole GPU comes first."""
        pools: dict[str, GpuPool] = {}
        for partition in self.best_first(account, only):
            nodes = [node for node in self.nodes if node.partition == partition]
            for node in sorted(nodes, key=lambda node: -node.count("")):
                for kind in node.gpus:
                    name, pool = self.gpu_pool(node, kind)
                    pools.setdefault(name, pool)
        models = sorted(map(gpus.identify, pools), key=lambda gpu: (gpu.is_slice, -gpu.tflops))
        return {gpu.name: pools[gpu.name] for gpu in models}

    def cpu_pool(self, account: str, only: str = "") -> CpuPool:
        """Nodes without GPUs if there are any: some sites refuse a job that would leave GPUs idle."""
        partitions = self.best_first(account, only)
        nodes = [node for node in self.nodes if node.partition in partitions]
        if not nodes:
            return CpuPool()
        best = min(nodes, key=lambda node: (bool(node.gpus), partitions.index(node.partition), -node.cpus))
        return CpuPool(
            partition=best.partition,
            max_time=self.time_text(best.partition),
            cpus=min(USUAL_CPUS, best.cpus),
            max_memory_gb=int(USABLE_MEMORY * best.memory_gb),
        )


@functools.cache
def reach(optional: bool) -> Cluster | None:
    """The cluster. If it is optional, as for a dry run, then None unless it answers at once."""
    if optional:
        try:
            once("sinfo", "-h", "-o", "%R", timeout=3)
        except UserError:
            return None
    return Cluster()
