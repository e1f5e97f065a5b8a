"""Two hosts, each a network namespace with a real sshd and folders of its own."""

import json
import shutil
import signal

import pytest
from support import ROOT, SMALL, Box, metrics, run, train, until
from support.bundles import write_bundle
from support.evaluated import evaluate_here
from support.faults import rank_process
from support.services.hosts import Hosts
from support.trainers import write_copy
from support.working_copies import fix, write_project

pytestmark = pytest.mark.slow
FLAGS = [*SMALL, "--num-epochs=4", "--mg-every=0", "--device=cpu", "--checkpoint-every=5"]


class Desk(Box):
    def __call__(self, *words, **options):
        return run(
            *self.hosts.inside("desk"), "bash", ROOT / "submit.sh", *words, cwd=self.folder, **self.env | options
        )


@pytest.fixture
def desk(tmp_path, data):
    private = tmp_path / "desk"
    desk = Desk(
        private, DATA_DIR=shutil.copytree(data, private / "data"), BACKEND="ssh", HOSTS="one,two", RUN_NAME="run"
    )
    desk.brake = tmp_path / "brake"
    desk.brake.touch()
    with Hosts(private, PYTHONPATH=ROOT / "tests/support/hooks", BRAKE=desk.brake) as desk.hosts:
        desk.env["PATH"] = desk.hosts.path
        yield desk


def step(desk):
    return desk.status("run")[0]["step"] or 0


def test_one_command_trains_and_the_run_survives_the_loss_of_each_host(desk, data, tmp_path):
    desk("train_tiny", "--", *FLAGS)  # the launcher has exited, and the run goes on
    until(lambda: step(desk) >= 6)
    rank_process("runs/run/trainer.py", 1, among=desk.hosts.processes_on("two")).send_signal(signal.SIGKILL)
    (restart,) = until(lambda: desk.status("run")[0]["restarts"])
    assert restart["message"] == "rank 1 on two was killed by SIGKILL"
    until(lambda: step(desk) >= restart["saved_step"] + restart["lost_steps"] + 3)
    desk.hosts.power_off("two")
    (row,) = desk.wait("run")
    assert (row["state"], row["reason"]) == ("failed", "host two died or stopped responding")
    until(lambda: len(desk.hosts.processes_on("one")) == 1, what="only sshd to be left")
    assert "host two" in desk.refuses("resume")

    desk.hosts.power_on("two")
    desk("resume")
    until(lambda: step(desk) >= row["step"] + 12)
    desk.hosts.power_off("one")
    assert "host one died" in desk.wait("run")[0]["reason"]

    desk.hosts.power_on("one")
    shutil.rmtree(desk.hosts.folder / "one/slowrun")  # it comes back with a new disk
    bundle = desk.runs / "run/trainer.py"  # neither bringing the checkpoints here nor fetching may undo this fix
    write_copy(bundle, ("resumed from step", "with the fix, resumed from step"), original=bundle)
    with open(desk.hosts.folder / "two/slowrun/runs/run/trainer.py", "a") as on_the_host:
        on_the_host.write("# mine\n")
    assert f"edited on two, and is set aside there as trainer.py.edited. The copy that counts is {bundle}" in (
        desk("resume", HOSTS="two,one").stderr
    )
    until(lambda: "with the fix, resumed from step" in desk("logs", "--no-follow").stdout.rsplit(": start ", 1)[-1])
    desk("cancel")
    assert desk.wait("run")[0]["state"] == "cancelled"
    desk.brake.unlink()
    desk("resume", HOSTS="two,one", WAIT=1)
    desk("verify")
    train(data, tmp_path / "plain", *FLAGS, "--no-self-check", ranks=2, program=bundle)
    assert (desk.runs / "run/model.safetensors").read_bytes() == (tmp_path / "plain/model.safetensors").read_bytes()
    assert metrics(desk.runs / "run")["world_size"] == 2 and list(desk.logs.glob("*.one.out"))


def test_an_unknown_host_key_or_a_missing_gpu_starts_nothing(desk):
    assert "has 0 GPU(s), not 1" in desk.refuses("train_multinode", "--", *SMALL, NUM_GPUS=1)
    (desk.hosts.folder / "known_hosts").write_text("")
    assert "Host key verification failed" in desk.refuses("train_tiny", "--", *FLAGS)
    until(lambda: [len(desk.hosts.processes_on(name)) for name in ("one", "two")] == [1, 1], 20)


def test_a_model_and_its_tasks_are_carried_to_the_hosts(desk, data, saved):
    desk.brake.unlink()
    model = shutil.copytree(saved("cosine").folder, desk.folder / "edited")
    (desk.folder / "my.txt").write_text("Some text to score, of more than two rows of thirty-two bytes each, in all.")
    flags = ["--text", desk.folder / "my.txt", "--tasks=copa"]
    bundle = write_bundle(desk.folder / "bundle")
    desk("eval", "--", *flags, MODEL="edited", EVAL_BUNDLE=bundle, WAIT=1)
    found = json.loads((desk.runs / "run/eval.json").read_text())
    here = evaluate_here(model, desk.folder / "here", *flags, "--bundle", bundle)
    assert found == here | {key: pytest.approx(here[key]) for key in ("val_loss", "bits_per_byte")}


def test_the_points_of_another_program_keep_their_own_files_on_other_hosts(desk):
    script = write_project(desk.folder)
    desk("train", TRAINER=script, TORCHRUN=0, HOSTS="one", SWEEP="n=1,2")
    assert [row["state"] for row in desk.wait("run")] == ["completed", "failed"]
    assert not (desk.runs / "run/n=1/project").exists()
    fix(desk.runs / "run")
    desk("resume", HOSTS="two")
    desk.completes("run")
    assert metrics(desk.runs / "run/n=2")["seen"] == ["--n=2", "--n=2"]


def test_a_name_that_is_used_again_never_gives_the_other_runs_results(desk):
    sweep = {"TRAINER": write_project(desk.folder), "TORCHRUN": 0, "SWEEP": "n=1,3"}
    desk("train", HOSTS="two", **sweep)
    desk.wait("run")
    first = desk.runs.rename(desk.folder / "other_runs")
    assert "host two already has another run named run" in desk.refuses("train", HOSTS="two", **sweep)

    shutil.rmtree(desk.hosts.folder / "two/slowrun/runs/run")
    desk("train", "--", "--second", HOSTS="two", **sweep)
    desk.wait("run")
    assert "--second" in str(metrics(desk.runs / "run/n=1"))
    desk("verify", "run", RUNS_DIR=first, ok=None)  # it fetches
    assert "--second" not in str(metrics(first / "run/n=1"))
