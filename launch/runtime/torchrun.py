"""torchrun, found wherever torch is, but without its countdown.

On TERM, torchrun kills its ranks after 30 s, though Slurm's GraceTime or KillWait may give them minutes to save. Here
TERM is only passed on. Whoever sent it also sends the KILL.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys

from .processes import can_list_children, children

TERMINATED = 128 + signal.SIGTERM  # the exit code, even if the ranks end cleanly: their work is not done


def main(argv: list[str]) -> int:
    exit_code = 0

    def pass_on(*_: object) -> None:
        nonlocal exit_code
        exit_code = TERMINATED
        ranks = children(os.getpid())
        if not ranks:
            os._exit(TERMINATED)
        for rank in ranks:
            with contextlib.suppress(OSError):
                os.killpg(rank, signal.SIGTERM)  # each has a session of its own

    torchrun = importlib.import_module("torch.distributed.run")
    if can_list_children():
        os.environ["PET_SIGNALS_TO_HANDLE"] = "SIGINT,SIGHUP,SIGQUIT"  # a torch without this option ignores it
        signal.signal(signal.SIGTERM, pass_on)
    sys.tracebacklimit = 0  # torchrun's own traceback would only bury the message of the rank that failed
    torchrun.main(argv)
    return exit_code
