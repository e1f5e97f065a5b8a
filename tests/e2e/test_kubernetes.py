"""A real API server judges the manifests, and the pods' own command runs as local processes."""

import base64
import json
import shutil
import signal
import subprocess

import pytest
import yaml
from support import BRIEF, PLAIN, ROOT, SMALL, Box, environ, history, metrics, run, until
from support.bundles import write_bundle
from support.faults import strike
from support.services.kube import Kube
from support.trainers import write_copy
from support.working_copies import check_outputs, fix, write_project

from launch.config import jobs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kube():
    with Kube() as server:
        yield server


@pytest.fixture
def box(kube, tmp_path, data):
    volume = tmp_path / "volume"
    (volume / "slowrun").mkdir(parents=True)
    shutil.copytree(data, volume / "datasets/fineweb")
    (tmp_path / "site.toml").write_text(
        '[settings]\nCONTAINER_IMAGE = "torch"\nKUBE_VOLUME = '
        f'"slowrun-data"\n[kubernetes]\nmount = "{volume}"\nsecrets = ["wandb"]'
    )
    return Box(tmp_path, BACKEND="kubernetes", SITE="site.toml", RUN_NAME="Run_1", **kube.env)


@pytest.mark.parametrize("kind", ["jobset", "rayjob"])
@pytest.mark.parametrize("site", ["kubernetes", "gke_a4x"])
def test_every_job_is_accepted_under_strict_validation(kube, rendered, tmp_path, site, kind):
    example = {"TRAINER": ROOT / "examples/nemo_llama405b.py", "NUM_NODES": 16, "NUM_GPUS": 4}
    for job in set(jobs.names()) - {"demo", "chat_report"}:  # those two run only on the submitting machine
        text = rendered(job, SITE=site, KUBE_KIND=kind, KUBE_QUEUE="team", **(example if job == "train" else {}))[
            "job.yaml"
        ]
        (tmp_path / "job.yaml").write_text(text)
        kube("create", "--validate=strict", "--dry-run=server", "-f", tmp_path / "job.yaml")
        first = next(yaml.safe_load_all(text))
        assert first["spec"]["suspend"] and first["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
        assert ("nvidia.com/gpu" in text) == (job != "prepare_data")
        if first["kind"] == "JobSet":  # a CRD's schema checks shapes; the Job that it will become is checked in full
            kube.create(
                "batch/v1",
                "Job",
                "as-a-job",
                first["spec"]["replicatedJobs"][0]["template"]["spec"],
                "--dry-run=server",
            )
    (tmp_path / "job.yaml").write_text(text.replace("  suspend:", "  suspended:"))
    kube("create", "--validate=strict", "--dry-run=server", "-f", tmp_path / "job.yaml", ok=False)


@pytest.mark.parametrize("kind", ["jobset", "rayjob"])
def test_submit_status_and_cancel(box, kube, kind):
    assert "not found" in box.refuses("train_tiny", "--", *BRIEF, KUBE_VOLUME="absent")
    box("train_tiny", "--", *BRIEF, KUBE_KIND=kind, KUBE_QUEUE="team")
    (row,) = box.status("Run_1")
    assert (row["state"], row["reason"]) == ("pending", "Kueue has not admitted it yet") and row["job_id"] in kube(
        "get", kind
    )
    box("cancel")
    assert box.status("Run_1")[0]["state"] == "cancelled" and row["job_id"] not in kube("get", f"{kind},configmap")


def start_pods(box, kube, name):
    """What the kubelet would do: mount the ConfigMap, set the variables, run the command. Only DNS is stood in for."""
    job = json.loads(kube("get", "jobset", name, "-o", "json"))["spec"]["replicatedJobs"][0]["template"]["spec"]
    files, mount = json.loads(kube("get", "configmap", name, "-o", "json")), box.folder / name
    mount.mkdir(exist_ok=True)
    (mount / "job.sh").write_text(files["data"]["job.sh"])
    for archive, content in files["binaryData"].items():
        (mount / archive).write_bytes(base64.b64decode(content))
    (container,) = job["template"]["spec"]["containers"]
    env = {entry["name"]: entry["value"] for entry in container["env"]}
    assert env["SLOWRUN_HEAD"] == (f"{name}-node-0-0.{name}" if job["completions"] > 1 else "127.0.0.1")
    assert container["envFrom"] == [{"secretRef": {"name": "wandb"}}]
    env |= {
        "SLOWRUN_HEAD": "localhost",
        "PATH": f"{box.env['ENV_PATH']}/bin:/usr/bin:/bin",
        "PYTHONPATH": box.env["PYTHONPATH"],
        "BRAKE": box.brake,
    }
    command = [word.replace("/slowrun/", f"{mount}/") for word in container["command"]]
    return [
        subprocess.Popen(command, env=environ(**env, JOB_COMPLETION_INDEX=i), stdout=subprocess.DEVNULL)
        for i in range(job["completions"])
    ]


def test_the_pods_train_through_an_eviction_and_a_resume(box, kube):
    box.slowly()
    box("train_multinode", "--", *SMALL, "--max-train-steps=120")
    name, folder = box.status("Run_1")[0]["job_id"], box.folder / "volume/slowrun/runs/Run_1"
    pods = start_pods(box, kube, name)
    until(lambda: len(history(folder)) >= 3)
    strike(folder, 1, signal.SIGKILL)  # both pods restart it where they are
    pods[1].send_signal(signal.SIGTERM)
    assert all(pod.wait(120) not in (0, 78) for pod in pods) and metrics(folder)["status"] == "stopped"
    box("cancel")
    bundle = box.runs / "Run_1/trainer.py"
    write_copy(bundle, ("resumed from step", "with the fix, resumed from step"), original=bundle)
    with open(folder / "trainer.py", "a") as on_the_volume:
        on_the_volume.write("# mine\n")
    box("sample", "--tokens=1", ok=None)  # it fetches the volume's files, which must not undo the fix
    box("resume")
    box.brake.unlink()
    name = box.status("Run_1")[0]["job_id"]
    assert [pod.wait(300) for pod in start_pods(box, kube, name)] == [0, 0]
    log = box("logs").stdout
    assert metrics(folder)["world_size"] == 2 and "with the fix, resumed from step" in log
    assert (folder / "trainer.py.edited").read_text().endswith("# mine\n")
    assert "trainer.py was edited on the volume" in "".join(path.read_text() for path in folder.glob("pod_*.out"))
    box("verify")
    run("kubectl", "delete", "jobset", name, **kube.env)


def test_another_run_of_the_same_name_on_the_volume_is_neither_continued_nor_reported(box, kube):
    box.slowly()
    box("train", "--", "new", **PLAIN)
    name, folder = box.status("Run_1")[0]["job_id"], box.folder / "volume/slowrun/runs/Run_1"
    folder.mkdir(parents=True)
    done = {"event": "end", "job": "old", "submission": 1, "outcome": "completed"}
    (folder / "attempts.jsonl").write_text(json.dumps(done))
    assert [pod.wait(60) for pod in start_pods(box, kube, name)] == [78]
    assert box.status("Run_1")[0]["state"] == "pending" and not (folder / "ran.jsonl").exists()
    box("cancel")


def test_the_pods_fine_tune_and_score_models_on_their_volume(box, kube, saved):
    box.slowly()
    box.brake.unlink()
    source = shutil.copytree(saved("nanochat").folder, box.folder / "volume/base")
    assert "the pods cannot see" in box.refuses("eval", MODEL=saved("tiny").folder)
    in_turn = {
        # The source was never trained, so it has no record of its data.
        "tuned": (["train", "--", "--max-train-steps=2", "--assume-unseen"], {"INIT_FROM": source}),
        "score": (["eval", "--", "--tasks=copa"], {"MODEL": "tuned", "EVAL_BUNDLE": write_bundle(box.folder / "b")}),
    }
    for run_name, (words, settings) in in_turn.items():
        box(*words, RUN_NAME=run_name, **settings)
        assert [pod.wait(300) for pod in start_pods(box, kube, box.status(run_name)[0]["job_id"])] == [0]
        box.completes(run_name)
    result = json.loads((box.runs / "score/eval.json").read_text())
    assert result["val_loss"] == pytest.approx(metrics(box.runs / "tuned")["val_loss"])
    assert (result["model"], result["tasks"]["copa"]["count"]) == (str(box.runs / "tuned"), 20)


def test_the_points_of_another_program_have_their_own_files_on_the_volume(box, kube):
    box.slowly()
    box.env |= {"TORCHRUN": 0, "SWEEP": "n=1,2"}
    assert "cannot each have a copy" in box.refuses("train", TRAINER="/opt/in_the_image/train.py")
    box("train", TRAINER=write_project(box.folder))
    assert [pod.wait(120) for pod in start_pods(box, kube, box.status("Run_1")[0]["job_id"])] == [78]
    box("cancel", ok=None)
    fix(box.runs / "Run_1")
    box("resume")
    assert [pod.wait(120) for pod in start_pods(box, kube, box.status("Run_1")[-1]["job_id"])] == [0]
    check_outputs(box.folder / "volume/slowrun/runs/Run_1")
