"""How backends differ. Code outside backends/ asks for one of these, never for a backend's name."""

from __future__ import annotations

from typing import NamedTuple


class Traits(NamedTuple):
    # Where the job runs.
    runs_here: bool = False  # on this machine's own cores and GPUs
    one_node: bool = False  # it can never have more
    named_hosts: bool = False  # on the machines in HOSTS, each with its own copy of the code and the data
    shares_disk: bool = True  # it sees this machine's folders and Python environment
    has_volume: bool = False  # it runs in an image, and its data and run folder are on a volume

    # How it is started.
    has_queue: bool = False  # with accounts, time limits, dependencies, and a job of its own for each point
    reserves_memory: bool = False  # it is held to the host memory that it asks for
    prepares_data: bool = True  # otherwise prepare_data runs on this machine
    uses_ray: bool = False  # Ray starts the ranks, in place of torchrun
    container_runtimes: tuple[str, ...] = ()  # those that can run CONTAINER_IMAGE, the preferred one first

    # How it is followed.
    attached: bool = False  # the launcher always stays with it, and Ctrl-C stops it
    longest_pause: float = 15  # seconds between two questions about it
