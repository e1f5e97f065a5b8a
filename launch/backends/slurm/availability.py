"""Which GPUs are free, and when Slurm would start a job. Nothing is queued."""

from __future__ import annotations

import re

from ...config.sites import GpuPool
from ...plan import Plan, Stage
from ...runtime import slurm_commands
from ..base import Cards
from . import client, directives
from .cluster import Cluster, parse_gpus
from .preflight import with_features

# Such a node takes jobs. A sign after the state says more: ~ and # are of power saving, and - of a planned job.
# Any other, such as * for a node that does not respond, or $ for maintenance, means that it takes none.
TAKES_JOBS = r"(idle|mix|comp|plnd)[~#+-]?"


def gpus_in_use(cluster: Cluster) -> dict[str, dict[str, int]]:
    """By type, for each node that can take another job. One whose CPUs are all taken cannot."""
    found = {}
    for line in cluster.listing("sinfo", "-ahN", "-O", "NodeList:200,StateCompact:40,GresUsed:1000"):
        words = line.split()
        if len(words) >= 2 and re.fullmatch(TAKES_JOBS, words[1]):
            found[words[0]] = parse_gpus("".join(words[2:]))
    return found


def cards(cluster: Cluster, pools: dict[str, GpuPool], constraint: str, unwanted: set[str]) -> dict[str, Cards]:
    """For each GPU_TYPE whose nodes can be seen. `unwanted` nodes have none free."""
    in_use = gpus_in_use(cluster)
    found = {}
    for name, pool in pools.items():
        kind = name if pool.slurm_name == "=" else pool.slurm_name
        partitions = pool.partition.split(",") if pool.partition else cluster.partitions
        suitable = with_features(with_features(cluster.nodes, pool.constraint), constraint)
        nodes = {node.name: node for node in suitable if node.count(kind) and node.partition in partitions}
        free = []
        for node in nodes.values():
            if node.name in in_use and node.name not in unwanted:
                used = in_use[node.name]
                taken = used.get(kind, 0) if kind else sum(used.values())
                free.append(max(0, node.count(kind) - taken))
        if nodes:
            total = sum(node.count(kind) for node in nodes.values())
            found[name] = Cards(total, sum(free), max(free, default=0))
    return found


def expected_start(plan: Plan, stage: Stage) -> float | None:
    """By `sbatch --test-only`, which assumes that every job runs to its time limit."""
    options = directives.allocation(plan, stage.resources) + directives.extra_options(plan, stage.resources)
    with client.explained("sbatch"):
        result = slurm_commands.call("sbatch", "--test-only", *options, "--wrap=true", timeout=30)
    _, _, answer = result.stderr.partition(" to start at ")
    return client.parse_moment(answer)
