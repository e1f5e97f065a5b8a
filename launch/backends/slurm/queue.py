"""How jobs stand: one question to the controller, and one to accounting for those that it has forgotten."""

from __future__ import annotations

import getpass

from ...errors import UserError
from ..base import Live, Question
from .client import ask, once

WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SUSPENDED", "RESV_DEL_HOLD")
RUNNING = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING", "STOPPED")
FINAL_OUTCOMES = ("completed", "failed", "cancelled", "stopped")
MOST_LOOKED_UP = 300  # in accounting, which is slow

Known = dict[tuple[str, str], Live]  # by a job's id and name: ids alone are reused


def parse_jobs(text: str) -> Known:
    """Lines of id|state|reason|name."""
    known = {}
    for line in text.splitlines():
        if line.count("|") < 3:
            continue
        job, state, reason, name = line.split("|", 3)
        job = job.partition("_[")[0]  # the tasks of an array that have not started may share a line
        first_word = state.split()[0]  # as in "CANCELLED by 1001"
        if first_word in WAITING:
            known[job, name] = Live("pending", reason)
        elif first_word in RUNNING:
            known[job, name] = Live("running")
        else:
            known[job, name] = Live("ended", f"{state} {reason}")
    return known


def array_id(job: str) -> str:
    return job.partition("_")[0]


def in_queue(patient: bool) -> Known:
    query = ["squeue", "-ahr", "-t", "all", "-u", getpass.getuser(), "-o", "%i|%T|%r|%j"]
    return parse_jobs(ask(*query) if patient else once(*query, timeout=20))


def in_accounting(questions: list[Question]) -> Known:
    """Accounting, where there is any, remembers why Slurm ended a job that could not say so itself."""
    silent = {array_id(job) for _, job, last_event in questions if not (last_event and last_event.get("message"))}
    ids = sorted(silent, key=int)[-MOST_LOOKED_UP:]
    if not ids:
        return {}
    try:
        listing = once("sacct", "-nPX", "-o", "jobid,state,reason,jobname%200", "-j", ",".join(ids), timeout=10)
    except UserError:
        return {}
    return {key: live for key, live in parse_jobs(listing).items() if live.state == "ended"}


def answer(question: Question, known: Known) -> Live | None:
    run, job, last_event = question
    if (job, run.name) in known or last_event:
        return known.get((job, run.name))
    return known.get((array_id(job), run.name))


def may_be_alive(question: Question) -> bool:
    has_ended = question.last_event and question.last_event.get("outcome") in FINAL_OUTCOMES
    return bool(question.job) and not has_ended


def answers(questions: list[Question], patient: bool) -> list[Live | None]:
    try:
        known = in_queue(patient)
    except UserError as error:
        return [Live("unknown", str(error)) if may_be_alive(question) else None for question in questions]
    forgotten = [question for question in questions if question.job and (question.job, question.run.name) not in known]
    known = in_accounting(forgotten) | known
    return [answer(question, known) for question in questions]
