"""The Slurm backend. What only a submission needs is imported there, which keeps `status` quick."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ...errors import UserError
from ...record import Run
from ...traits import Traits
from ..base import Backend, Live, Question
from . import client, queue

if TYPE_CHECKING:
    from ...plan import Plan
    from .cluster import Cluster


class Slurm(Backend):
    traits = Traits(has_queue=True, reserves_memory=True, container_runtimes=("apptainer", "singularity", "pyxis"))

    def scheduler(self, optional: bool) -> Cluster | None:
        from . import cluster

        return cluster.reach(optional)

    def check(self, plan: Plan) -> Plan:
        from . import preflight

        cluster = self.scheduler(optional=plan.dry)
        if not cluster:
            return plan.with_line("note", "no cluster answers here, so its limits are unchecked")
        try:
            stages = [
                replace(stage, resources=preflight.check(cluster, plan, stage.resources)) for stage in plan.stages
            ]
        except UserError as error:
            if plan.dry and plan.site.gpu:  # a dry run may be for another site than this one
                return plan.with_line("warning", f"this cluster would refuse the job: {error}")
            raise
        return replace(plan, stages=stages)

    def render(self, plan: Plan) -> dict[str, str]:
        from .directives import render_stage, script_name

        return {script_name(plan, stage): render_stage(plan, stage) for stage in plan.stages if stage.pending}

    def submit(self, plan: Plan, run: Run) -> None:
        from .directives import script_name

        submitted: list[str] = []
        try:
            for stage, record in zip(plan.stages, run.record.stages, strict=True):
                if stage.pending:
                    after = submitted[-1:] or plan.after
                    record.job = client.sbatch(str(plan.folder / script_name(plan, stage)), after)
                    submitted.append(record.job)
        except BaseException:
            if submitted:
                self.cancel(run, submitted)
            raise

    def live(self, questions: list[Question], patient: bool) -> list[Live | None]:
        return queue.answers(questions, patient)

    def cancel(self, run: Run, jobs: list[str]) -> None:
        client.ask("scancel", *reversed(jobs))  # dependents first
