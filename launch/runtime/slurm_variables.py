"""Which of the caller's variables Slurm's commands are given."""

from __future__ import annotations

import re
from typing import Mapping

# SBATCH_* variables beat #SBATCH lines. These would change the plan; others, such as a reservation, are kept.
OVERRIDING = (
    r"SBATCH_(ACCOUNT|ARRAY|CONSTRAINT|ERROR|EXPORT|GPUS|GRES|JOB_NAME|MEM|"
    r"NO_REQUEUE|OPEN_MODE|OUTPUT|PARTITION|QOS|REQUEUE|SIGNAL|TIMELIMIT|WAIT)"
)
# These would hide jobs and nodes from a question, or from a cancel.
FILTERS = r"SQUEUE_|SINFO_|SACCT_|SCANCEL_"
# These describe the job that is submitting. Inherited, they would fail the new job or bind it to the wrong CPUs.
INHERITED = (
    r"SLURM_(?!CONF|JWT)|SLURMD_|SRUN_|PMIX?_|PET_|TORCHELASTIC_|"
    r"SLOWRUN_(RUN_|HEAD|PORT|NODE|HOST|MIRROR|PEAK|SUBMISSION)"
)
# So do these, but outside a job they are the user's own.
INHERITED_IN_A_JOB = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "TMPDIR", "RANK", "LOCAL_RANK", "WORLD_SIZE")


def clean_environment(env: Mapping[str, str]) -> dict[str, str]:
    in_a_job = "SLURM_JOB_ID" in env
    kept = {}
    for name, value in env.items():
        if re.match(f"{OVERRIDING}|{FILTERS}|{INHERITED}", name) or (in_a_job and name in INHERITED_IN_A_JOB):
            continue
        kept[name] = value
    return kept
