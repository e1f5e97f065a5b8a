"""Answer planning's questions from the backend, the environment and the other runs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import older_runs
from ...analysis import models, sweeps
from ...backends import backend, cluster_of
from ...backends.slurm import preflight
from ...backends.slurm.cluster import Cluster
from ...config.settings import Settings
from ...config.sites import Site
from ...environment import bundles, places, programs
from ...errors import UserError
from ...files import Json
from ...plan import Bundle, Line, Plan, Preparation, Project
from ...planning.after import Awaited
from ...planning.draft import EarlierPoint, Environment, FoundModel, FoundParent, RunningPreparation
from ...record import load
from ...runs import dependencies, forks, state
from ...runs.code import sources, versions
from ...runs.state import PointState
from ...runtime import attempts
from . import summary


@dataclass(frozen=True)
class Surroundings:
    """planning/draft.py describes the methods."""

    settings: Settings
    site: Site
    code: Path  # the playbook whose programs are asked
    planned: Sequence[Plan] = ()  # a pipeline's earlier steps, which have their folders but are not queued yet

    def is_planned(self, point: PointState) -> bool:
        return any(plan.folder == point.run.folder for plan in self.planned)

    def job_of(self, point: PointState) -> str:
        """A planned step's job is known by its run's name until it is queued."""
        return point.run.name if self.is_planned(point) else point.job

    def scheduler(self) -> Cluster | None:
        return cluster_of(self.settings, optional=self.settings.on("DRY_RUN"))

    def gpu_allowance(self, partition: str, gpu_type: str) -> int:
        cluster = self.scheduler()
        if not cluster:
            return 0
        return preflight.gpu_allowance(cluster, self.settings, self.site, partition, gpu_type)

    def environment(self) -> Environment:
        settings = self.settings
        is_needed = backend(settings["BACKEND"]).traits.shares_disk and not settings.on("DRY_RUN")
        path = places.ready_location(settings) if is_needed else places.location(settings)
        return Environment(
            path=path,
            modules=places.modules_of(path),
            variables=programs.caches(settings),
            needs_image=places.is_from_conda_forge(path),
            notes=places.shadowing_notes(path),
        )

    def ask(self, arguments: list[str], request: Any = None) -> Any:
        return programs.ask(self.settings, arguments, request, self.code)

    def bundle(self, trainer: str, program: str, name: str, place: str) -> Json:
        return bundles.make(self.settings, trainer, program, name, place)

    def ask_trainer(self, bundle: Bundle, question: str, request: Json) -> Json:
        return bundles.ask(self.settings, bundle, question, request)

    def tell(self, label: str, text: str) -> None:
        summary.show([Line(label, text)], sys.stderr if self.settings.on("DRY_RUN") else None)

    def has_module(self, name: str) -> bool:
        return programs.has_module(self.settings, name)

    def being_prepared(self, data_dir: str) -> tuple[PointState, Preparation] | None:
        for plan in self.planned:
            if plan.preparation and plan.preparation.out == data_dir.rstrip("/"):
                return state.states_of(load(plan.folder))[-1], plan.preparation
        is_a_lone_dry_run = self.settings.on("DRY_RUN") and not self.planned  # it may be meant for another machine
        return None if is_a_lone_dry_run else dependencies.being_prepared(self.settings, data_dir)

    def tokenizer_of_run(self, word: str) -> str:
        return dependencies.tokenizer_of_run(self.settings, word)

    def preparation_of(self, data_dir: str) -> RunningPreparation | None:
        found = self.being_prepared(data_dir)
        if not found:
            return None
        point, made = found
        remote = point.run.record.remote
        folder = Path(remote.folder) if remote else point.folder
        size = dependencies.expected(made.size)
        return RunningPreparation(
            point.run.name,
            self.job_of(point),
            folder,
            self.can_await(point),
            size,
            made.tokenizer,
        )

    def find_model(self, word: str) -> FoundModel:
        path, point = models.find(self.settings, word, for_a_job=True)
        on_volume = str(path) if path.is_relative_to(self.site.kubernetes.mount) else ""
        if not point:
            return FoundModel(str(path), path, on_volume)
        remote = point.run.record.remote
        if remote and remote.volume:
            on_volume = str(Path(remote.folder, point.leaf))
        # Without a queue, a job that watches a folder would take an earlier ending for the one that it waits for.
        has_ended_before = attempts.completed(point.all_events)
        same_disk = bool(remote) != backend(self.settings["BACKEND"]).traits.shares_disk
        can_wait = self.can_await(point) and same_disk and (point.has_own_job or not has_ended_before)
        return FoundModel(point.name, path, on_volume, point.active, self.job_of(point), can_wait)

    def find_parent(self, word: str) -> FoundParent:
        point = forks.find(self.settings, word)
        run = point.run
        backend(run.backend).fetch_checkpoints(run, point.leaf)
        volume = run.record.remote if run.record.remote and run.record.remote.volume else None
        if point.active:
            model = self.find_model(str(point.folder))
        elif volume:
            model = FoundModel(point.name, point.folder, str(Path(volume.folder, point.leaf)))
        else:  # not by find_model, which would refuse it for damage to weights that a fork does not read
            is_on_volume = point.folder.is_relative_to(self.site.kubernetes.mount)
            model = FoundModel(point.name, point.folder, str(point.folder) if is_on_volume else "")
        file = run.bundle_of(point.leaf)
        recorded = run.record.bundles[file.name] if file else None
        return FoundParent(
            model=model,
            flags=forks.data_flags(point) + forks.device_flags(point),
            bundle=Bundle("", recorded.original, recorded.place) if recorded else None,
            cwd=run.record.cwd,
            first_weights=forks.first_weights(point),
            is_only_on_a_volume=bool(volume),
            is_completed=point.state == "completed",
            created=run.record.created,
            unrecorded_trainer=forks.unrecorded_trainer(point),
        )

    def trainer_of_parent(self, word: str) -> Path | None:
        return forks.trainer_of(forks.find(self.settings, word))

    def unedited_trainer(self, trainer: str, text: str) -> str:
        return versions.find(self.settings, trainer, versions.stamp_in(text)) or versions.shipped_text(trainer)

    def earlier_points(self, sweep_file: str) -> list[EarlierPoint]:
        runs = sweeps.SweepFiles(self.settings).runs_of(sweep_file)
        return [
            EarlierPoint(run.name, swept, point.state)
            for run, points in zip(runs, state.states(runs), strict=True)
            for swept, point in zip(run.record.swept, points, strict=True)
        ]

    def digests_of(self, files: dict[str, Path]) -> list[str]:
        runs = sweeps.SweepFiles(self.settings).runs_of(self.settings["SWEEP"])
        has_older_runs = any(older_runs.is_older_snapshot(run.code) for run in runs)
        earlier = sources.earlier_digests(files) if has_older_runs else []  # they take long to compute
        return [sources.digest_of(files), *earlier]

    def helpers_of(self, script: Path, project: Path) -> list[Path]:
        return list(sources.helpers_of(script, [script.parent, project]).values())

    def code_digests(self, script: Path, project: Path) -> list[str]:
        return self.digests_of(sources.files_to_submit(script, project))

    def project_digests(self, project: Project) -> list[str]:
        paths = {name: project.root / name for name in sorted(project.copied)}
        return self.digests_of({name: path for name, path in paths.items() if sources.may_be_loaded(path)})

    def awaited(self) -> list[Awaited]:
        """The runs that AFTER names."""
        words = [word.strip() for word in self.settings["AFTER"].split(",")]
        found = []
        for word in filter(None, words):
            name, left = dependencies.find_awaited(self.settings, word)
            jobs = list(dict.fromkeys(map(self.job_of, left)))
            found.append(Awaited(name, jobs, [self.folder_to_watch(point) for point in left]))
        return found

    def folder_to_watch(self, point: PointState) -> Path:
        remote = point.run.record.remote
        traits = backend(self.settings["BACKEND"]).traits
        if remote:
            same_disk = bool(traits.has_volume and remote.volume)
        else:
            same_disk = traits.shares_disk
        is_unclear = not point.has_own_job and dependencies.shows_an_old_ending(point)
        if not same_disk or (is_unclear and not self.is_planned(point)) or not self.can_await(point):
            raise UserError(f"AFTER: this job cannot wait for {point.name}: submit it when that has completed")
        return Path(remote.folder, point.leaf) if remote else point.folder

    def can_await(self, point: PointState) -> bool:
        """A queue holds a job until another of its own has ended. Elsewhere, a job watches the other's folder."""
        traits = backend(self.settings["BACKEND"]).traits
        has_a_live_job = point.active and self.job_of(point)
        if traits.named_hosts or traits.has_queue != point.has_own_job or not has_a_live_job:
            return False
        cluster = self.scheduler()
        # A Slurm dependency does not reach across clusters.
        return not cluster or point.run.record.cluster in ("", cluster.name)
