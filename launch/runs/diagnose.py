"""Why a job waits or has failed, in plain words, and what to do next."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from .. import older_runs
from ..files import read_json
from ..paths import COMMAND, SETUP
from ..runtime.after import AFTER_IS_DUE
from ..runtime.attempts import START_MARK, Event
from ..runtime.faults import Fault
from . import integrity, lineage, unstarted
from .history import last_row
from .state import PointState


class Explanation(NamedTuple):
    """The cause and the next step. Either may be empty, and `explain` fills in the step's {placeholders}."""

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
    (r"BeginTime", "its time to start has not come, as just after a requeue or with --begin", ""),
    (r"JobHeld|.*held", "it is held", "scontrol release {job}"),
    (
        r"ReqNodeNotAvail|Reserv",
        "its nodes are down, or reserved for maintenance",
        "wait, or cancel and resume with a shorter TIME",
    ),
    (
        r"Partition(Time|Node|Config)|.*PerJob|MaxMemPerLimit|BadConstraints",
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
NO_GPU_MEMORY = Explanation("the GPU ran out of memory", "NUM_GPUS=... {resume}, with more or larger GPUs")
NO_HOST_MEMORY = Explanation("the job ran out of host memory", "MEMORY_GB=... {resume}")
NO_DISK = Explanation("the disk or quota is full", "free some space, then {resume}")
NO_DATA = Explanation("its data is missing, or the job before it did not complete", PREPARE_AND_RESUME)
REPLACED_DATA = Explanation(
    "its data was replaced after it was submitted", "put that data back, then {resume}; or start a new run"
)
NO_GPU = Explanation("it asked for GPUs and saw none", "{command} doctor --node")
NOT_FINITE = Explanation("the loss is not finite", "start a run with a lower --lr-multiplier")
ANOTHER_NODE = "{resume}; if that node fails again, put EXCLUDE=NODE before that"
# By the cause that the program, or its supervisor, has recorded. Where `why` is empty, its message says it best.
CAUSES = {
    "gpu_memory": NO_GPU_MEMORY,
    "host_memory": NO_HOST_MEMORY,
    "disk_full": NO_DISK,
    "missing_data": NO_DATA,
    "replaced_data": REPLACED_DATA,
    "changed_file": Explanation(step="{resume}, which checks that its tokens are the same"),
    "no_gpu": NO_GPU,
    "not_finite": NOT_FINITE,
    "wrong_loss": Explanation(step="fix your trainer, and start a new run"),
    "missing_package": Explanation(step=f"{SETUP}, then {{resume}}"),
    "gpu": Explanation(step=ANOTHER_NODE),
    "hung": Explanation(step="{resume}; if a step may really take that long, add -- --hang-timeout SECONDS"),
    "killed": Explanation(step=ANOTHER_NODE),
}
KILLED_FOR_MEMORY = (
    "oom-kill",
    "oom_kill",
    "OUT_OF_MEMORY",
    "Out Of Memory",
    "xceeded job memory",
    "exceeded memory limit",
)
NCCL_SIGNS = ("ncclSystemError", "ncclInternalError", "ncclRemoteError", "NCCL error", "ncclUnhandled")
PYTHON_ERROR = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception): .+)$", re.MULTILINE)
# What C++ and glibc say when Python exits under a thread that still runs, such as one of torch's process group.
ABORT_AT_EXIT = re.compile(r"terminate called without an active exception|FATAL: exception not rethrown")


class Failure(NamedTuple):
    """A failure is known by the `reason` that our supervisor has recorded, or by others' words in the log."""

    explanation: Explanation
    signs: tuple[str, ...] = ()  # from Slurm, CUDA, Python and other programs, which record no cause
    reason: str = ""


NCCL_FAILURE = Failure(Explanation(), NCCL_SIGNS)  # why_nccl_failed explains it
# The first that matches wins, so causes come before their effects.
FAILURES = (
    Failure(NO_GPU_MEMORY, ("CUDA out of memory",)),
    Failure(NO_HOST_MEMORY, (*KILLED_FOR_MEMORY, "MemoryError", "can't allocate memory")),
    Failure(NO_DISK, ("No space left", "quota exceeded")),
    Failure(NO_DATA, ("DependencyNever", "CANCELLED Dependency"), reason="unmet_need"),
    Failure(REPLACED_DATA, reason="replaced_data"),
    Failure(
        Explanation(
            "its program wants a GPU, as nanoGPT does whenever torchrun starts it",
            "TORCHRUN=0 {resume} runs one plain process; or ask for GPUs",
        ),
        signs=("_cuda_setDevice", "not compiled with CUDA"),
    ),
    Failure(
        Explanation(
            "this torch build does not suit the GPU or its driver",
            f"GPU_TYPE=... DRIVER_CUDA=... {SETUP}, then {{resume}}",
        ),
        signs=("no kernel image", "driver on your system is too old"),
    ),
    Failure(
        Explanation("it restarted without making progress", "TIME=... {resume}, with more time"),
        reason="no_progress",
    ),
    Failure(
        Explanation("it reached its time limit", "TIME=... {resume}"),
        signs=("DUE TO TIME LIMIT",),
        reason="time_limit",
    ),
    Failure(
        Explanation("a node failed", ANOTHER_NODE),
        signs=("NODE_FAIL", "DUE TO NODE FAILURE", "uncorrectable ECC", "fallen off the bus", "BOOT_FAIL"),
    ),
    Failure(Explanation("it was preempted", "{resume}"), ("PREEMPTED",)),
    Failure(Explanation(step="bring the host back, then {resume}"), reason="lost_host"),
    NCCL_FAILURE,
    Failure(Explanation(step="{resume}"), older_runs.LOST_RANK),
    Failure(
        Explanation("it was killed, perhaps because it ran out of host memory", "MEMORY_GB=... {resume}"),
        signs=("Signal 9", "SIGKILL"),
    ),
    Failure(
        Explanation("the environment lacks a package", f"{SETUP}, then {{resume}}"),
        signs=("ModuleNotFoundError",),
    ),
)


def log_tail(path: Path, size: int = 40_000) -> str:
    """The end of a log, from the job's last start on."""
    try:
        with open(path, "rb") as log:
            log.seek(max(0, path.stat().st_size - size))
            text = log.read().decode(errors="replace")
    except OSError:
        return ""
    last_start = max(0, text.rfind(START_MARK))
    return text[last_start:]


def ending_of(point: PointState) -> Event:
    """Its last event, which has a `reason` and a `message` whichever release wrote it."""
    return older_runs.with_reason(point.last_event or Event())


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
            return Explanation(unstarted.with_slurms_words(why, point), step)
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


def why_nccl_failed(point: PointState) -> Explanation:
    """Ranks that have taken a step together were connected rightly, whatever has happened since."""
    faults = [event["fault"] for event in point.events if "fault" in event]
    row = last_row(point.folder)
    began = min((event.get("time", 0) for event in point.events), default=0)
    steps = [fault["step"] for fault in faults]
    if row and row.get("_timestamp", began) >= began:  # a row from an earlier submission proves nothing
        steps.append(row["_step"])
    if any(steps):
        why = f"NCCL failed after step {max(steps)}, so the ranks had connected: a node, a GPU or a link has failed"
        return Explanation(why, "NCCL_DEBUG=WARN {resume}; if it names one node, add EXCLUDE=NODE")
    check = "check NCCL_SOCKET_IFNAME in the site profile's [env]"
    if not point.metrics and point.run.record.cwd and not point.run.record.bundles:  # it records no steps
        return Explanation("NCCL failed", f"NCCL_DEBUG=INFO {{resume}}; if that was before its first step, {check}")
    return Explanation("NCCL could not connect the GPUs", f"NCCL_DEBUG=INFO {{resume}}; {check}")


def aborted_after_an_exception(text: str) -> bool:
    """Then the signal only ended a program that had failed already, and its node is not to blame."""
    abort = ABORT_AT_EXIT.search(text)
    return bool(abort and PYTHON_ERROR.search(text[: abort.start()]))


def why_by_cause(point: PointState, fault: Fault, text: str) -> Explanation | None:
    """None unless a cause was recorded, and says more than the log does."""
    cause = fault.get("cause")
    if cause == "killed" and aborted_after_an_exception(text):
        cause = "exit"
    if cause in (None, "exit"):
        cause = point.cause or older_runs.cause_in(text)
    if cause == "killed" and any(sign in text for sign in KILLED_FOR_MEMORY):
        cause = "host_memory"
    if cause not in CAUSES:
        return None
    last = point.last_event or {}
    message = last.get("message") or fault.get("message") or point.metrics.get("error", "")
    why, step = CAUSES[cause]
    return Explanation(why or message[:300], step)


def why_by_table(point: PointState, reasons: set[str], text: str, errors: list[str]) -> Explanation | None:
    """The first of FAILURES that fits. Where that gives no `why`, the job's own words say it best."""
    for failure in FAILURES:
        why, step = failure.explanation
        if failure.reason and failure.reason in reasons:
            own_words = ending_of(point)["message"] or next(iter(errors), "")
            return Explanation(why or own_words[:200], step)
        for sign in failure.signs:
            if sign not in text:
                continue
            if failure is NCCL_FAILURE:
                return why_nccl_failed(point)
            own_words = next((line for line in errors if sign in line), sign)
            return Explanation(why or own_words[:200], step)
    return None


def where_to_fix(point: PointState) -> str:
    """The next step after an error in the code. A job runs a copy, so an edit of the original does not reach it."""
    record = point.run.record
    bundle = point.run.bundle_of(point.leaf)
    if bundle and record.bundles[bundle.name].original:  # the user's copy, of which the job runs a bundle
        return "fix that and submit again; or fix it in {bundle}, then {resume}"
    if record.cwd:  # the user's own trainer, in a code snapshot
        return "fix that and submit again; or fix it in {project}, then {resume}"
    return "fix that, then {resume}"


def why_failed(point: PointState) -> Explanation:
    ending = ending_of(point)
    was_to_start = not point.last_event or ending.get("outcome") == "continued"
    if was_to_start and point.job and lacks_log_folder(point):
        why = f"its LOG_DIR, {point.run.record.log_dir}, was removed, so Slurm could not open its log"
        return Explanation(why, "{resume}")
    jobs_word = ending.get("message", "")
    if ending["reason"] == "unmet_need" and point.run.record.settings.get("AFTER"):
        return why_not_after(point)
    if jobs_word and (point.folder / AFTER_IS_DUE).exists():
        return Explanation(jobs_word, "see `{command} logs {name}`, fix it in {templates} if need be, then {resume}")

    # There are four witnesses: the scheduler, the log, the supervisor and the trainer.
    schedulers_word = point.live.detail if point.live else ""
    log = log_tail(point.logs[-1]) if point.logs else ""
    trainers_word = point.metrics.get("error", "") if point.metrics.get("status") == "failed" else ""
    text = "\n".join([schedulers_word, log, jobs_word, trainers_word])
    fault = ending.get("fault", Fault())
    if recorded := why_by_cause(point, fault, text):
        return recorded

    errors = re.findall(r"^error: (.*)$", text, re.MULTILINE)
    if fault.get("cause") in ("exception", "os_error", "lost_contact"):  # the root, whichever rank spoke first
        errors.insert(0, jobs_word or fault["message"])
    errors += [word for word in (jobs_word, trainers_word) if word]
    reasons = {ending["reason"]}
    if schedulers_word.startswith("TIMEOUT"):
        reasons.add("time_limit")
    remote = point.run.record.remote
    if remote and len(remote.hosts) > 1 and ending.get("event") == "start" and errors:
        reasons.add("lost_host")  # the head has recorded no end, and another host has said why
    if known := why_by_table(point, reasons, text, errors):
        return known

    # After the table, as the log may tell why a rank was lost.
    if fault.get("cause") == "lost_contact":
        return Explanation(errors[0][:300], "{resume}")
    if ending["reason"] == "not_requeued":
        return Explanation(jobs_word, "{resume}")
    errors += PYTHON_ERROR.findall(text)
    if errors:
        return Explanation(errors[0][:300], where_to_fix(point))
    if fault.get("cause") == "launcher":
        return Explanation(fault["message"], "{resume}")
    return why_silent(point)


def why_diverged(point: PointState) -> Explanation:
    """What a trainer of ours has found, and the fork that rolls it back. Its words hold no placeholders."""
    if "config" not in read_json(point.folder / "config.json") or point.stage.name == "chains":
        return NOT_FINITE
    facts = point.metrics.get("not_finite", {})
    what = "the gradient is not finite" if facts.get("is_in_gradient") else NOT_FINITE.why
    why = ". ".join(filter(None, [what, facts.get("finding")]))
    step = lineage.rollback(point).replace("{", "{{").replace("}", "}}")  # `explain` will format it
    return Explanation(why, step)


def with_placeholders(point: PointState) -> Explanation:
    if unstarted.was_ended_by_slurm(point) and not lacks_log_folder(point):
        return Explanation(*unstarted.explain(point))
    if point.state in ("failed", "cancelled") and (parent := lineage.unfinished_parent(point)):
        return Explanation(f"it was to fork {parent}, which did not complete", "resume that run, then {resume}")
    if point.state == "pending":
        return why_pending(point)
    if point.state == "failed":
        found = why_failed(point)
        return why_diverged(point) if found == NOT_FINITE else found
    never_started = point.state == "cancelled" and not point.events
    if never_started and point.run.record.settings.get("AFTER") and not point.cancelled_here:
        return why_not_after(point)
    if never_started and point.run.record.after and not point.cancelled_here:
        return Explanation("its data is missing: the job that was to prepare it did not complete", PREPARE_AND_RESUME)
    if point.state == "stopped" and point.last_event:
        return Explanation(ending_of(point).get("message", ""), "{resume}")
    if point.state in ("stopped", "cancelled"):
        return Explanation(step="{resume}")
    if damage := integrity.damage(point):
        return Explanation(damage, "{resume} rebuilds it" if integrity.can_be_rebuilt(point) else "")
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
        templates=run.folder / "templates" if "JOB_TEMPLATE" in run.record.settings else "your template",
        bundle=run.bundle_of(point.leaf),
        log_dir=shlex.quote(run.record.log_dir),
    )
    return Explanation(why, step)
