"""Print where a Slurm job's nodes meet: `address [INTERFACE]` of the first node, or a free `port` on it."""

from __future__ import annotations

from . import network, slurm_job


def main(argv: list[str]) -> int:
    if argv[0] == "port":
        print(network.free_port())
        return 0
    on_interface = network.address_of(argv[1]) if len(argv) > 1 else None
    print(on_interface or slurm_job.head_address())
    return 0
