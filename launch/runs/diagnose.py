"""Why a job waits or has failed, in plain words, and what to do next."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from ..paths import COMMAND, SETUP
from . import results
from .state import PointState


class Explanation(NamedTuple):
    """Either may be empty."""

    why: str = ""
    step: str = ""


PREPARE_AND_RESUME = "{command} prepare_data, then {resume}"
# The start of the scheduler's reason, what it means, and the next step.
PENDING = (
    (r"BeingSubmitted", "it is being submitted", ""),
    (r"Priority", "other jobs are ahead of it", "wait; fewer GPUs or a shorter TIME start sooner"),
    (r"Resources", "it is next in line, and waits for nodes to come free", "wait"),
    (
        r"Nodes required",
        "it waits for nodes that are busy, down or drained",
        "wait; `sinfo -R` shows any that are down",
    ),
    (r"DependencyNever", "a job that it needs has failed", "cancel it, fix that job, and submit again"),
    (r"Dependency", "it waits for the job before it", ""),
    (r"JobArrayTaskLimit", "it waits for other points of its sweep (MAX_PARALLEL)", ""),
    (r"BeginTime", "it was requeued, and may start again in a moment", ""),
    (r"JobHeld|.*held", "it is held", "scontrol release {job}"),
    (
        r"ReqNodeNotAvail|Reserv",
        "its nodes are down, or reserved for maintenance",
        "wait, or cancel and resume with a shorter TIME",
    ),
    (
        r"Partition(Time|Node|Config)|.*PerJob",
        "it asks for more than a job may have, and will never start",
        "cancel it, and resume with less",
    ),
    (r"Partition(Down|Inactive)", "its partition is closed", "wait, or cancel and resume with another PARTITION"),
    (r"Assoc|QOS", "you or your account have reached a limit", "wait for your other jobs to end"),
    (r"Suspended", "Kueue has not admitted it yet", "wait; `kubectl get workloads` shows the quota that it lacks"),
    (
        r"PodsStarting",
        "its pods are being placed or are pulling the image",
        "if this lasts, see `kubectl describe pods`",
    ),
    (r"None|$", "the scheduler has not looked at it yet", ""),
)
# Words in the log, the cause, and the next step. The first that matches wins, so causes come before their effects.
# Where the cause is empty, the program's own message says it best.
FAILURES = (
    (
        ("out of memory at one row", "the GPU ran out of memory", "CUDA out of memory"),
        "the GPU ran out of memory",
        "NUM_GPUS=... {resume}, with more or larger GPUs",
    ),
    (
        (
            "oom-kill",
            "oom_kill",
            "OUT_OF_MEMORY",
            "Out Of Memory",
            "MemoryError",
            "can't allocate memory",
            "xceeded job memory",
            "exceeded memory limit",
        ),
        "the job ran out of host memory",
        "MEMORY_GB=... {resume}",
    ),
    (
        ("disk or quota is full", "No space left", "quota exceeded"),
        "the disk or quota is full",
        "free some space, then {resume}",
    ),
    (
        ("no token files", "is unfinished", "and this job needs it", "DependencyNever", "CANCELLED Dependency"),
        "its data is missing, or the job before it did not complete",
        PREPARE_AND_RESUME,
    ),
    (
        ("was replaced after it was prepared", "has changed since this run was submitted"),
        "its data was replaced while it waited",
        "put that data back, then {resume}; or start a new run",
    ),
    (("is not finite", "are not finite"), "the loss is not finite", "start a run with a lower --lr-multiplier"),
    (
        ("_cuda_setDevice", "not compiled with CUDA"),
        "its program wants a GPU, as nanoGPT does whenever torchrun starts it",
        "TORCHRUN=0 {resume} runs one plain process; or ask for GPUs",
    ),
    (("GPU(s) on",), "it asked for GPUs and saw none", "{command} doctor --node"),
    (
        ("no kernel image", "driver on your system is too old"),
        "this torch build does not suit the GPU or its driver",
        f"GPU_TYPE=... DRIVER_CUDA=... {SETUP}, then {{resume}}",
    ),
    (("made no progress",), "it restarted without making progress", "TIME=... {resume}, with more time"),
    (("DUE TO TIME LIMIT", "TIMEOUT", "reached its time limit"), "it reached its time limit", "TIME=... {resume}"),
    (
        ("NODE_FAIL", "DUE TO NODE FAILURE", "uncorrectable ECC", "fallen off the bus", "BOOT_FAIL"),
        "a node failed",
        "{resume}; if that node fails again, put EXCLUDE=NODE before that",
    ),
    (("PREEMPTED",), "it was preempted", "{resume}"),
    (("died or stopped responding", "did not join"), "", "bring the host back, then {resume}"),
    (
        ("ncclSystemError", "ncclInternalError", "NCCL error", "ncclUnhandled"),
        "NCCL could not connect the GPUs",
        "NCCL_DEBUG=INFO {resume}; check NCCL_SOCKET_IFNAME in the site profile's [env]",
    ),
    (("stopped responding", "lost contact with"), "", "{resume}"),
    (("Signal 9", "SIGKILL"), "a rank was killed, most often for want of host memory", "MEMORY_GB=... {resume}"),
    (("ModuleNotFoundError",), "the environment lacks a package", f"{SETUP}, then {{resume}}"),
)


def log_tail(path: Path, size: int = 40_000) -> str:
    """The end of a log, from the job's last start on."""
    try:
        with open(path, "rb") as log:
            log.seek(max(0, path.stat().st_size - size))
            text = log.read().decode(errors="replace")
    except OSError:
        return ""
    return text[max(0, text.rfind(": start ")) :]


def lacks_log_folder(point: PointState) -> bool:
    """Slurm does not make a log's folder, and fails the job without a word."""
    return point.has_own_job and not os.path.isdir(point.run.record.log_dir)


def why_pending(point: PointState) -> Explanation:
    if lacks_log_folder(point):
        why = f"its LOG_DIR, {point.run.record.log_dir}, has been removed, so it will fail as it starts"
        return Explanation(why, "mkdir -p {log_dir}")
    if not point.live or point.live.state != "pending":
        return Explanation("it waits for the work before it")
    for pattern, why, step in PENDING:
        if re.match(pattern, point.live.detail):
            return Explanation(why, step)
    return Explanation(point.live.detail)


def why_not_after(point: PointState) -> Explanation:
    why = f"it was to start after {point.run.record.settings['AFTER']}, and a job that it waited for did not complete"
    return Explanation(why, "resume that run, then {resume}; or, to start without it, AFTER= {resume}")


def why_silent(point: PointState) -> Explanation:
    """For a job that failed without a message."""
    last = point.last_event
    if not last and not point.job:
        return Explanation("its submission was interrupted", "{resume}")
    if not last and point.is_packed and point.logs[-1].exists():
        return Explanation("its task ended before its turn came", "{resume}")
    if not last and point.run.record.settings.get("AFTER"):
        return why_not_after(point)
    if not last and point.run.record.after:
        return Explanation("the job that was to prepare its data did not complete", PREPARE_AND_RESUME)
    if not last:
        return Explanation("it never started its program", "{command} logs {name}")
    if last["event"] == "start":
        return Explanation("it was killed without a word, as when its machine goes down", "{resume}")
    return Explanation(f"its program ended with code {last.get('code', 1)}", "{command} logs {name}")


def why_failed(point: PointState) -> Explanation:
    was_to_start = not point.last_event or point.last_event.get("outcome") == "continued"
    if was_to_start and point.job and lacks_log_folder(point):
        why = f"its LOG_DIR, {point.run.record.log_dir}, was removed, so Slurm could not open its log"
        return Explanation(why, "{resume}")
    schedulers_word = point.live.detail if point.live else ""
    log = log_tail(point.logs[-1]) if point.logs else ""
    jobs_word = point.last_event.get("message", "") if point.last_event else ""
    if jobs_word.endswith("and this job needs it") and point.run.record.settings.get("AFTER"):
        return why_not_after(point)
    trainers_word = point.metrics.get("error", "")
    text = "\n".join([schedulers_word, log, jobs_word, trainers_word])

    errors = re.findall(r"^error: (.*)$", text, re.MULTILINE)
    errors += [word for word in (jobs_word, trainers_word) if word]
    for signs, cause, step in FAILURES:
        for sign in signs:
            if sign in text:
                own_words = next((line for line in errors if sign in line), sign)
                return Explanation(cause or own_words[:200], step)

    errors += re.findall(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception): .+)$", text, re.MULTILINE)
    if not errors:
        return why_silent(point)
    bundle = point.run.bundle_of(point.leaf)
    if bundle and point.run.record.bundles[bundle.name].original:  # the user's copy, of which the job runs a bundle
        return Explanation(errors[0][:300], "fix that and submit again; or fix it in {bundle}, then {resume}")
    if point.run.record.cwd:  # the user's own trainer, in a snapshot
        return Explanation(errors[0][:300], "fix that and submit again; or fix it in {project}, then {resume}")
    return Explanation(errors[0][:300], "fix that, then {resume}")


def with_placeholders(point: PointState) -> Explanation:
    if point.state == "pending":
        return why_pending(point)
    if point.state == "failed":
        return why_failed(point)
    never_started = point.state == "cancelled" and not point.events
    if never_started and point.run.record.settings.get("AFTER") and not point.cancelled_here:
        return why_not_after(point)
    if never_started and point.run.record.after and not point.cancelled_here:
        return Explanation("its data is missing: the job that was to prepare it did not complete", PREPARE_AND_RESUME)
    if point.state == "stopped" and point.last_event:
        return Explanation(point.last_event.get("message", "").removesuffix(": resume the run"), "{resume}")
    if point.state in ("stopped", "cancelled"):
        return Explanation(step="{resume}")
    if damage := results.damage(point):
        return Explanation(damage, "{resume} rebuilds it" if results.can_be_rebuilt(point) else "")
    if point.state == "unknown" and point.live:
        return Explanation(point.live.detail)
    return Explanation()


def explain(point: PointState) -> Explanation:
    """The reason for a point's state, and the next step."""
    why, step = with_placeholders(point)
    if not step:
        return Explanation(why)
    run = point.run
    resume = "start the trainer again" if run.record.bare else f"{COMMAND} resume {run.name}"
    step = step.format(
        resume=resume,
        command=COMMAND,
        name=point.name,
        job=point.job,
        project=run.folder / "project",
        bundle=run.bundle_of(point.leaf),
        log_dir=shlex.quote(run.record.log_dir),
    )
    return Explanation(why, step)
