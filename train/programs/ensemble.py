"""Fit a mixture of the chains' snapshots on held-out training documents, and score it on validation.

    python train ensemble --recipe unlimited --input-bin DATA --run-dir RUN      # reads RUN/chain_*/

It takes the chains' flags. Like them it stops when asked, and resumes with any number of processes.
"""

from __future__ import annotations

import hashlib
import json
import shutil
import time
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.batches import Loader, validation_rows
from harness.engine import evaluate
from harness.errors import UserError
from harness.files import FORMAT_VERSION, read_json, read_tensors, write_json, write_tensors
from harness.fixed_weights import sampled_targets
from harness.fork_code import helper_digests
from harness.kernel_choice import kernels_for_all
from harness.model import build_model, restored_phase
from harness.older_formats import with_present_names
from harness.parameters import count_parameters, named_state
from harness.program import Program
from harness.ranks import World
from harness.resumable import Resumable
from harness.saved_files import trainer_of
from harness.source import source_of
from harness.tracks import is_scored_as_the_records, track_result
from programs.chain_config import ChainConfig, hold_out
from train_gpt import Phase

SIZES = (8, 16, 32, 64, 128, 256)  # of the mixtures that are scored
HELD_OUT_ROWS = 64
SNAPSHOT_ROUNDING = 0.02  # allowed for bf16 weights and other hardware


def fit_mixture(probabilities: Tensor) -> Tensor:
    """[members, targets] probabilities to the members' weights."""
    noise = torch.randn(len(probabilities), generator=torch.Generator().manual_seed(0))
    logits = (1e-4 * noise).requires_grad_()
    adam = torch.optim.Adam([logits], lr=0.5)
    for _ in range(300):
        adam.zero_grad()
        mixture = logits.softmax(0) @ probabilities
        loss = -mixture.clamp_min(1e-12).log().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_([logits], 1.0)
        adam.step()
    return logits.detach().double().softmax(0).clamp_min(1e-30)


@dataclass
class State:
    """What a checkpoint holds beside the sums."""

    step: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    weights: list[float] = field(default_factory=list)  # one for each member, once they are fitted
    made_with: str = ""  # a digest of all that the sums depend on; an older release wrote none


class Ensemble(Resumable):
    """A step scores one member: first every member on the held-out rows, then the chosen ones on validation."""

    cfg: ChainConfig

    def check_chain(self, folder: Path) -> None:
        theirs = read_json(folder / "config.json")
        changed = []
        for setting in fields(self.cfg):
            name = setting.name
            may_differ = setting.metadata.get("free") or name in ("seed", "chain")
            ours = getattr(self.cfg, name)
            if not may_differ and theirs["config"].get(name, ours) != ours:  # an older chain lacks newer fields
                changed.append(name)
        if theirs["data"]["surveys"] != self.data.facts["surveys"]:
            changed.append("data")
        if changed:
            raise UserError(f"{folder} was trained with other {', '.join(changed)}: give the chains' flags")

    def find_members(self) -> dict[str, Any]:
        """Each snapshot with its validation loss, and each chain's metrics."""
        members: list[tuple[str, float]] = []
        chains = []
        for folder in sorted(self.folder.glob("chain_*")):
            metrics = read_json(folder / "metrics.json")
            if metrics.get("status") != "completed":
                raise UserError(f"{folder} has not finished: resume the run")
            self.check_chain(folder)
            chains.append(metrics)
            for step, loss in metrics["validations"]:
                if step > metrics.get("replaced_at", 0):  # the code that a fix replaced may have had too low a loss
                    members.append((f"{folder.name}/snapshots/step_{step:09d}.safetensors", loss))
        if not members:
            raise UserError(
                f"there are no chains in {self.folder}: train them with `python train chain`, into chain_0 and so on"
            )
        return {"members": members, "chains": chains}

    def probabilities(self, member: int, rows: Tensor, total: int) -> Tensor:
        """A member's probability of each target. Rank 0 reads its file, and `rows` are this rank's of `total`."""
        world = self.world
        name, _ = self.members[member]
        tensors, about = read_tensors(self.folder / name) if world.rank == 0 else ({}, {})
        if tensors:
            tensors = with_present_names(tensors, about)
        for key, x in named_state(self.model).items():
            if tensors:
                x.copy_(tensors[key])
            world.share(x)
        phase = restored_phase(Phase(), world.tell(about.get("phase")))
        losses = evaluate(self.model, world, rows, total, phase, self.cfg.device_batch_size)
        return (-losses).exp().flatten().cpu()

    def set_up(self) -> None:
        cfg = self.cfg
        world = self.world
        self.is_checked = cfg.self_check  # even if this code is unedited, as that of its chains may not have been
        found = world.tell(self.find_members() if world.rank == 0 else None)
        self.members = found["members"]
        self.chains = found["chains"]
        self.steps = len(self.members) + min(len(self.members), SIZES[-1])
        self.model = build_model(cfg, self.data.vocab, kernels_for_all(cfg, world), world.device).requires_grad_(False)
        self.model.bos = self.data.bos

        held = hold_out(cfg, self.data)
        loader = Loader(cfg, self.data)
        self.held_count = min(HELD_OUT_ROWS, held.length // loader.width)
        self.held_rows = loader.plain_rows(held, range(world.rank, self.held_count, world.size))
        val = validation_rows(cfg, self.data.val.length).tolist()
        self.val_count = len(val)
        self.val_rows = loader.plain_rows(self.data.val, val[world.rank :: world.size])

    def circumstances(self) -> str:
        """A digest of the code, the members, and whether they are checked."""
        source = source_of(type(self.cfg), type(self))  # within an older release's trainer, there is no self.source
        facts = [helper_digests(source), self.members, self.is_checked]
        return hashlib.sha256(source + json.dumps(facts).encode()).hexdigest()

    def resume(self) -> None:
        """Only rank 0's sums count, so the others' are not restored."""
        self.sums = {
            "held": torch.zeros(len(self.members), self.held_count * self.cfg.seq_len),
            "mixed": torch.zeros(self.val_count * self.cfg.seq_len),
        }
        self.sums["watched"] = torch.zeros(len(self.members), len(sampled_targets(self.sums["mixed"])))
        latest = self.checkpoints.latest() if self.world.rank == 0 else None
        saved, about = latest or ({}, {})
        now = self.circumstances()
        if about.get("made_with", now) != now:  # the new code may be the fix of a fault that is in those sums
            self.world.say("note: the code, the chains or SELF_CHECK have changed, so the ensemble is made anew")
            saved, about = {}, {}
        for key, x in saved.items():
            self.sums[key].copy_(x)
        about.pop("schema_version", None)
        self.state = State(**self.world.tell(about | {"made_with": now}))

    def checked_probabilities(self, member: int) -> Tensor:
        """Those of the validation targets."""
        probabilities = self.probabilities(member, self.val_rows, self.val_count)
        self.sums["watched"][member] = sampled_targets(probabilities)
        name, recorded = self.members[member]
        loss = -probabilities.double().clamp_min(1e-30).log().mean().item()
        if self.is_checked and not abs(loss - recorded) < SNAPSHOT_ROUNDING:
            raise UserError(
                f"{name} scores {loss:.4f} here, and scored {recorded:.4f} in its chain, so `eval` could not repeat "
                "the ensemble's loss: undo the edit of the model or of its probabilities, or train the chains again"
            )
        return probabilities

    def is_the_mixture_of_its_weights(self, loss: float) -> bool:
        """Only rank 0 can tell."""
        chosen = self.sums["watched"].any(1)  # [members]
        if chosen.sum() < self.steps - len(self.members):  # it has resumed from an older release's checkpoint
            return True
        weights = torch.tensor(self.state.weights) * chosen
        mixed = self.sums["mixed"].double() / weights.sum()
        expected = (weights @ self.sums["watched"]).double() / weights.sum()
        is_its_loss = abs(-mixed.clamp_min(1e-12).log().mean().item() - loss) < 1e-4
        return is_its_loss and torch.allclose(sampled_targets(mixed), expected, rtol=1e-3)

    def add_to_mixture(self, size: int) -> float:
        """Add the member with the next largest weight. Returns the validation loss of the `size` that makes."""
        state = self.state
        if not state.weights:
            state.weights = self.world.tell(fit_mixture(self.sums["held"]).tolist())
            if not all(weight >= 0 for weight in state.weights):  # written so that NaN fails too
                raise UserError(
                    "fit_mixture gives a weight that is negative or not a number, so the mixture has no true "
                    "probabilities: keep each weight at 0 or more"
                )
        chosen = sorted(range(len(self.members)), key=lambda member: -state.weights[member])[:size]
        newest = chosen[-1]
        self.sums["mixed"] += state.weights[newest] * self.checked_probabilities(newest)
        mixture = self.sums["mixed"].double() / sum(state.weights[member] for member in chosen)
        loss = -mixture.clamp_min(1e-12).log().mean().item()
        if size in SIZES or state.step + 1 == self.steps:
            state.scores[f"top_{size}"] = loss
        return loss

    def take_step(self) -> None:
        state = self.state
        row = {"_step": state.step + 1, "_timestamp": time.time()}
        line = f"step {state.step + 1}/{self.steps}"
        if state.step < len(self.members):
            self.sums["held"][state.step] = self.probabilities(state.step, self.held_rows, self.held_count)
        else:
            row["val/loss"] = self.add_to_mixture(size=state.step - len(self.members) + 1)
            line += f"  val_loss {row['val/loss']:.4f}"
        state.step += 1
        self.record.log(row)
        self.world.say(line)

    def work(self) -> None:
        self.set_up()
        if self.is_checked and self.val_count != len(validation_rows(self.cfg, self.data.val.length)):
            raise UserError("the ensemble's validation rows are not the rows that its flags choose: undo that edit")
        self.resume()
        self.open_record(self.state.step)
        self.report("running")
        while self.state.step < self.steps:
            self.take_step()
            stop, due, _ = self.poll(self.state.step)
            if (stop or due) and self.world.writes:
                self.checkpoints.later(self.record.sync)
                self.checkpoints.later(self.checkpoints.write, self.state.step, self.sums, asdict(self.state))
                self.checkpoints.busy(wait=True)
            if stop:
                self.stopped(self.state.step)
                return
        self.finish()

    def keep_member(self, path: Path) -> str:
        """Make it the run's weights, and return their checksum.

        If the code has changed since its chain, the trainer that wrote it comes along.
        """
        tensors, about = read_tensors(path)
        weights = self.folder / "model.safetensors"
        checksum = write_tensors(weights, tensors, about)
        digest = about.get("trainer_sha256")
        if digest and not trainer_of(weights, digest) and (its_trainer := trainer_of(path, digest)):
            shutil.copyfile(its_trainer, self.folder / f"trainer.{digest[:8]}.py")
        return checksum

    def finish(self) -> None:
        best, best_loss = min(self.members, key=lambda member: member[1])
        loss = list(self.state.scores.values())[-1]  # the largest mixture's, not the one that validation would pick
        if self.is_checked and not self.world.tell(self.is_the_mixture_of_its_weights(loss)):
            raise UserError(
                "the ensemble's score is not that of its members, each with one fixed weight, so `eval` could not "
                "repeat it: change only how fit_mixture finds the weights, or set SELF_CHECK=0 for an unverified run"
            )
        checksum = ""
        if self.world.rank == 0:
            names = [name for name, _ in self.members]
            weights = dict(zip(names, self.state.weights, strict=True))
            write_json(self.folder / "ensemble.json", {"schema_version": FORMAT_VERSION, "weights": weights})
            checksum = self.keep_member(self.folder / best)

        # The rules take the chains to have run side by side.
        seconds = max(chain["train_seconds"] for chain in self.chains)
        hardware = [[name, count * len(self.chains)] for chain in self.chains for name, count in chain["hardware"]]
        has_official_rows = self.data.facts["official"] and is_scored_as_the_records(self.cfg)
        self.report(
            "completed",
            val_loss=loss,
            best_val_loss=loss,
            scores=self.state.scores,
            best_member_val_loss=best_loss,
            saved_weights=best,
            weights_checksum=checksum,
            train_seconds=seconds,
            track=track_result(self.cfg.track, has_official_rows, hardware, seconds),
        )
        self.world.say(
            f"completed: the ensemble scores {loss:.4f}; the best of its {len(self.members)} members {best_loss:.4f}"
        )

    def of_the_chains(self, key: str) -> list[Any]:
        """Each different entry that their metrics list."""
        entries = [entry for chain in self.chains for entry in chain.get(key, [])]
        return [entry for index, entry in enumerate(entries) if entry not in entries[:index]]

    def report(self, status: str, **more: Any) -> None:
        flops = [chain.get("flops") for chain in self.chains]  # an older release did not count them
        self.record.update(
            status=status,
            ensemble_members=len(self.members),
            parameter_count=count_parameters(self.model),
            steps_completed=self.state.step,
            steps_planned=self.steps,
            tokens_seen=sum(chain["tokens_seen"] for chain in self.chains),
            flops=sum(flops) if all(flops) else None,
            initial_val_loss=self.chains[0]["initial_val_loss"],
            **{key: self.of_the_chains(key) for key in ("hardware", "paths", "mg_groups")},  # they separate arms
            chain_trainers=self.of_the_chains("trainers"),  # likewise
            **more,
        )


class EnsembleProgram(Program):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.config_class = ChainConfig

    def run(self, cfg: ChainConfig, world: World) -> None:
        if not Path(cfg.run_dir).is_dir():
            raise UserError(
                f"{cfg.run_dir} does not exist: give --run-dir the folder that holds chain_0 and the others"
            )
        Ensemble(cfg, world).run()
