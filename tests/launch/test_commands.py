"""status, verify, report, sample, doctor and `export --standalone`, on copies of one real run."""

import json
import os
import re
import shutil
import sys
import tomllib

import pytest
from support import BRIEF, ROOT, SMALL, TWO_GROUPS, Box, losses, metrics, prepare, run, train
from support.trainers import write_copy
from support.written_runs import TRAINER, write_point, write_record, write_run

from launch import record
from launch.errors import UserError
from launch.runs import diagnose, state
from launch.runs.code import bundles
from launch.runtime import attempts


@pytest.fixture(scope="module")
def original(tmp_path_factory, data):
    box = Box(tmp_path_factory.mktemp("original"), DATA_DIR=data)
    box("train_tiny", "--", *BRIEF, RUN_NAME="run")
    return box.runs / "run"


@pytest.fixture
def folder(box, original):
    return shutil.copytree(original, box.runs / "run")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_lines(path, change):
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))


def failed_checks(box, *flags):
    result = box("verify", "--json", *flags, ok=None)
    answer = json.loads(result.stdout)
    assert answer["ok"] == (result.returncode == 0)
    return [check["check"] for check in answer["checks"] if not check["ok"]]


def test_verify_passes_a_sound_run_and_holds_it_to_demands(box, folder):
    assert failed_checks(box, "--min-parameters=1000", "--max-val-loss=9") == []
    demands = ["--require-cuda", "--require-fineweb", "--min-parameters=1e8", "--max-val-loss=1", "--track=tiny"]
    assert failed_checks(box, *demands) == ["cuda", "fineweb", "parameters", "val_loss", "track"]


@pytest.mark.parametrize(
    ("check", "spoil"),
    [
        (
            "finite",
            lambda f: edit_lines(
                f / "history.jsonl",
                lambda rows: [json.dumps(json.loads(rows[0]) | {"train/loss": float("nan")}) + "\n", *rows[1:]],
            ),
        ),
        ("finished", lambda f: edit(f / "metrics.json", status="running")),
        ("history", lambda f: edit_lines(f / "history.jsonl", lambda rows: rows[:-1])),
        ("history", lambda f: edit_lines(f / "history.jsonl", lambda rows: rows[:3] + rows[4:])),
        ("history", lambda f: edit(f / "metrics.json", best_val_loss=0.1)),
        ("loss_fell", lambda f: edit(f / "metrics.json", initial_val_loss=0.1)),
        ("weights", lambda f: os.truncate(f / "model.safetensors", 9000)),
        ("metrics", lambda f: (f / "metrics.json").write_text("{")),
    ],
)
def test_verify_fails(box, folder, check, spoil):
    spoil(folder)
    assert failed_checks(box) == [check]


def test_a_jobs_name_means_its_latest_run_and_a_slip_in_a_setting_is_pointed_out(box, folder):
    assert box.status("train_tiny")[0]["run"] == "run"
    slips = {"NUM_NODE": "NUM_NODES", "INITFROM": "INIT_FROM", "TOKENISER": "TOKENIZER", "recipe": "RECIPE"}
    warnings = box("check_node", DRY_RUN=1, **dict.fromkeys(slips, 2)).stderr
    for slip, name in slips.items():
        assert f"{slip} is not a setting: did you mean {name}?" in warnings


def test_a_name_does_not_make_data_fineweb(box, folder):
    edit(folder / "metrics.json", dataset_source="HuggingFaceFW/fineweb")
    assert failed_checks(box, "--require-fineweb") == ["fineweb"]


@pytest.mark.slow
def test_commands_take_a_folder_that_the_trainer_wrote_by_itself(box, data):
    train(data, box.folder / "by-hand", *BRIEF)
    assert failed_checks(box, "by-hand") == []
    assert box("sample", "by-hand", "--prompt", "The", "--tokens", "9").stdout.startswith("The")


def test_a_standalone_file_trains_alone_to_the_same_loss(box, folder, data):
    alone = box.folder / "alone"
    box("export", "--standalone", alone / "train.py")
    assert os.listdir(alone) == ["train.py"]
    flags = [*BRIEF, f"--input-bin={data}", "--run-dir=again"]
    run(sys.executable, "-I", "train.py", *flags, cwd=alone, **TWO_GROUPS)
    assert losses(alone / "again") == losses(folder)
    assert metrics(alone / "again")["best_val_loss"] == metrics(folder)["best_val_loss"]


def test_a_standalone_file_is_the_runs_own_or_the_copys_and_replaces_nothing_unasked(command, real, box, monkeypatch):
    target = box.folder / "out.py"
    folder = write_run(real, box.runs / "run", 3.3, beside={"helper.py": ""})
    for _ in range(2):  # the same file again loses nothing
        assert "also needs helper.py" in command("export", "run", "--standalone", target)
    assert target.read_bytes() == (folder / "trainer.py").read_bytes()

    copy = write_copy(box.folder / "my_gpt.py", ("\nimport math\n", "\nimport math  # mine\n"))
    monkeypatch.setenv("TRAINER", str(copy))
    command("export", "--standalone", target, "--force")
    assert bundles.trainer_within(target.read_text()) == copy.read_text()

    write_point(real, box.runs / "arms/a", 3.3)
    write_point(real, box.runs / "arms/b", 3.3, TRAINER + "x = 1\n")
    write_record(box.runs / "arms", ["a", "b"])
    refusals = {
        "out.py exists": ["run", "--standalone", target],
        "own source": ["run", "--standalone", folder / "trainer.py", "--force"],
        "is a folder": ["run", "--standalone", box.folder],
        "is empty": ["--standalone", ""],
        "name one, such as arms/b": ["arms", "--standalone", target, "--force"],
    }
    for message, words in refusals.items():
        with pytest.raises(UserError, match=message):
            command("export", *words)
    assert bundles.trainer_within(target.read_text()) == copy.read_text()


@pytest.mark.slow
def test_an_edited_run_of_an_older_release_keeps_its_verdict_and_is_checked_before_it_is_an_entry(box, second_release):
    line = "            hidden = F.silu(gate) * up\n"
    edits = {"sound": line.replace("silu", "gelu"), "leak": line + "            hidden = hidden + hidden.roll(-1, 1)\n"}
    for name, new in edits.items():
        original = second_release / "train/train_gpt.py"
        copy = write_copy(box.folder / f"{name}/my_gpt.py", (line, new), original=original)
        flags = [*SMALL, "--max-train-steps=6", "--eval-tokens=1000"]
        box("train_tiny", "--", *flags, root=second_release, RUN_NAME=name, TRAINER=copy)
    assert failed_checks(box, "leak") == []
    message = box.refuses("export", "leak", "--slowrun", "entry", SLOWRUN_SELF_CHECK=0)
    assert "fails the self-check" in message and not (box.folder / "entry").exists()
    assert "self-check: passed" in box("export", "sound", "--slowrun", "entry", "--baseline", "leak").stdout
    assert f"\n+{edits['sound']}" in (box.folder / "entry/pull_request.md").read_text()


def test_report_compares_runs_and_keeps_names_as_text(box, folder):
    for name, seed, loss in (("<script>alert(1)", 1, 3.0), ("other", 2, 4.0)):
        copy = shutil.copytree(folder, box.runs / name)
        edit(copy / "config.json", config=json.loads((copy / "config.json").read_text())["config"] | {"seed": seed})
        edit(copy / "metrics.json", best_val_loss=loss)
    lines = box("report", "<script>alert(1)", "other").stdout.splitlines()
    assert lines[0].split()[:3] == ["run", "state", "seed"] and "record" not in lines[0]
    assert lines[5].split() == ["<script>alert(1)", "2", "3.5000", "0.7071"]
    page = (box.runs / "report.html").read_text()
    assert page.count("<svg") == 5 and "<script" not in page and "&lt;script&gt;" in page and "src=" not in page


def test_status_asks_slurm_a_fixed_number_of_questions(box, original):
    (box.folder / "bin").mkdir()
    for name in ("squeue", "sacct"):
        (box.folder / "bin" / name).write_text(f"#!/bin/sh\necho {name} >>{box.folder}/calls\n")
        (box.folder / "bin" / name).chmod(0o755)
    saved = json.loads((original / "run.json").read_text())
    for i in range(100):
        (box.runs / str(i)).mkdir(parents=True)
        (box.runs / f"{i}/run.json").write_text(
            json.dumps(saved | {"backend": "slurm", "stages": [saved["stages"][0] | {"job": str(i + 1)}]})
        )
    rows = json.loads(box("status", "--json", PATH=f"{box.folder}/bin:{os.environ['PATH']}").stdout)
    assert len(rows) == 100 and (box.folder / "calls").read_text().split() == ["squeue", "sacct"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 6.14 GiB", "the GPU ran out of memory"),
        (
            "DistBackendError: NCCL error in: NCCLUtils.cpp, ncclSystemError: System call",
            "NCCL could not connect the GPUs",
        ),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "a node failed"),
        (
            "CUDA error: no kernel image is available for execution on the device",
            "this torch build does not suit the GPU or its driver",
        ),
    ],
)
def test_failures_that_need_a_gpu_are_recognised_by_their_words(box, folder, line, cause):
    (folder / "history.jsonl").unlink()
    why, step = explained(box, folder, line)
    assert why == cause and "resume run" in step


def explained(box, folder, line):
    (folder / "attempts.jsonl").unlink()
    edit(folder / "run.json", log_dir=str(box.folder))
    (point,) = state.states_of(record.load(folder))
    point.logs[-1].write_text(f"{line}\nChildFailedError: \n")
    return diagnose.explain(point)


@pytest.mark.parametrize(
    "words",
    ["rank 0 lost contact with rank 1 on b: gone", "no progress for 9 s (--hang-timeout): rank 1 stopped responding"],
)
def test_an_earlier_releases_lost_rank_is_known_by_its_words(box, folder, words):
    assert explained(box, folder, f"error: {words}\nSignal 9") == (words, "bash submit.sh resume run")


def test_a_lost_rank_is_known_by_its_cause_in_any_words(folder):
    fault = {"cause": "lost_contact", "message": "rank 1 is gone", "step": 3}
    (folder / "attempts.jsonl").unlink()
    attempts.add(folder, job="1", submission=1, event="end", outcome="failed", fault=fault)
    (point,) = state.states_of(record.load(folder))
    assert diagnose.explain(point) == ("rank 1 is gone", "bash submit.sh resume run")


def explained_ending(folder, **ending):
    (folder / "attempts.jsonl").unlink()
    attempts.add(folder, job="1", submission=1, event="end", outcome="failed", **ending)
    (point,) = state.states_of(record.load(folder))
    return diagnose.explain(point)


@pytest.mark.parametrize(
    ("reason", "older_words", "step"),
    [
        ("unmet_need", "data did not complete, and this job needs it", "bash submit.sh prepare_data"),
        ("replaced_data", "data was replaced after it was prepared", "put that data back"),
        ("no_progress", "3 starts in a row made no progress, so the job stops here.", "TIME=..."),
        ("time_limit", "the job reached its time limit", "TIME=..."),
        ("lost_host", "host two did not join", "bring the host back"),
        ("not_requeued", "no successor could be submitted: resume the run", "bash submit.sh resume run"),
    ],
)
def test_an_ending_is_known_by_its_reason_and_only_an_older_one_by_its_words(folder, reason, older_words, step):
    assert explained_ending(folder, reason=reason, message="in other words").step.startswith(step)
    assert explained_ending(folder, message=older_words).step.startswith(step)
    assert explained_ending(folder, reason="", message=older_words).step.startswith("fix that")


def test_the_supervisor_records_why_it_could_not_start(tmp_path):
    (tmp_path / "data").mkdir()
    attempts.add(tmp_path / "data", job="1", submission=1, event="end", outcome="failed")
    words = [ROOT / "launch/runtime", "supervise", f"--needs={tmp_path / 'data'}", "--", "true"]
    run(sys.executable, *words, ok=False, SLOWRUN_RUN_DIR=tmp_path / "run")
    assert [event["reason"] for event in attempts.read(tmp_path / "run")] == ["unmet_need"]


def test_nccl_failing_after_good_steps_is_not_blamed_on_the_settings(box, folder):
    why, step = explained(box, folder, "DistBackendError: NCCL error in: NCCLUtils.cpp, ncclSystemError: TIMEOUT")
    assert re.match(r"NCCL failed after step [1-9]", why) and "NCCL_SOCKET_IFNAME" not in step


@pytest.mark.slow
def test_doctor_gives_each_finding_its_fix(box):
    assert "40,000 training" in box("doctor").stdout
    lines = box("doctor", ENV_PATH="gone", RUNS_DIR="/dev/null/runs", ok=False).stdout
    assert (
        "does not exist: run `bash setup_env.sh`" in lines
        and "cannot be written. Fix: set RUNS_DIR" in lines
        and "wandb login" in lines
    )


@pytest.mark.slow
def test_a_cache_of_other_tokenizers_is_not_taken_for_gpt2s(box, gpt2, text, tmp_path):
    """tiktoken would download the missing files, which fails on a node without internet."""
    data = prepare(text, tmp_path / "gpt2", "--tokenizer=gpt2", "--train-tokens=5000", "--val-tokens=600")
    assert "GPT-2's tokenizer" not in box("doctor").stdout
    cache = tmp_path / "tiktoken"
    cache.mkdir()
    (cache / "another_tokenizer").touch()
    box.env |= {"DATA_DIR": data, "TIKTOKEN_CACHE_DIR": cache, "https_proxy": "http://127.0.0.1:1"}
    assert "preview   'ids " in box("train_tiny", "--", *BRIEF, DRY_RUN=1).text
    assert "GPT-2's tokenizer is not in the cache" in box("doctor").stdout


def test_version(box):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert box("--version").stdout == f"slowrun-playbook {project['version']}\n"
