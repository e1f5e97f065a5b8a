"""Whole runs of the trainer, as real processes."""

import math
import shutil
import socket
import sys
import time

import pytest
from support import PROGRAMS, TRAINER, history, losses, metrics, prepare, refusal, run, train

import train_gpt as gpt
from harness.flags import parse_config
from harness.tracks import is_scored_as_the_records

EXACT = ["--dropout=0", "--max-train-steps=6", "--total-batch-size=1024", "--mg-groups=4"]


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, train(data, folder, *EXACT)


@pytest.mark.parametrize(("ranks", "micro"), [(2, 3), (3, 4)])
def test_any_world_size_gives_the_same_losses(data, tmp_path, alone, ranks, micro):
    train(data, tmp_path, *EXACT, f"--device-batch-size={micro}", ranks=ranks)
    assert losses(tmp_path) == pytest.approx(losses(alone[0]), abs=1e-4)
    for key in ("initial_val_loss", "val_loss", "bits_per_byte"):
        assert metrics(tmp_path)[key] == pytest.approx(metrics(alone[0])[key], abs=1e-4)


def test_the_run_folder_and_the_log(alone):
    folder, result = alone
    final, rows = metrics(folder), history(folder)
    assert (final["status"], final["device"], final["steps_completed"], final["tokens_seen"]) == (
        "completed",
        "cpu",
        6,
        6 * 1024,
    )
    assert final["initial_val_loss"] == pytest.approx(math.log(257), abs=0.01)
    assert final["bits_per_byte"] == pytest.approx(final["val_loss"] / math.log(2), rel=0.01)
    assert final["track"] == {
        "name": "tiny",
        "met": False,
        "rules": {"official_data": False, "hardware": False, "time": True},
    }
    assert {
        "_step",
        "_timestamp",
        "train/loss",
        "train/lr",
        "train/tokens_per_second",
        "val/loss",
        "system/host_memory_gb",
    } <= set(rows[-1])
    assert all(word in result.stdout for word in ("step 1/6", "tokens/s", "MFU", "ETA"))


@pytest.mark.slow
def test_running_out_of_memory_on_one_rank_shrinks_the_micro_batch_on_all(data, tmp_path, alone):
    result = train(
        data, tmp_path, *EXACT, ranks=2, program=PROGRAMS / "faulty.py", FAULT="oom", FAULT_STEPS=1, FAULT_RANK=1
    )
    assert "micro-batches of 2," in result.stdout and "micro-batches of 1," in result.stdout
    assert losses(tmp_path) == pytest.approx(losses(alone[0]), abs=1e-4)
    assert metrics(tmp_path)["val_loss"] == pytest.approx(metrics(alone[0])["val_loss"], abs=1e-4)


@pytest.mark.slow
def test_running_out_of_memory_in_the_update_is_one_message(data, tmp_path):
    result = train(data, tmp_path, program=PROGRAMS / "faulty.py", FAULT="oom_in_update", FAULT_STEPS="", ok=False)
    assert "the GPU ran out of memory" in refusal(result)
    assert metrics(tmp_path)["status"] == "failed"


@pytest.mark.slow
def test_a_run_that_finished_early_goes_on_to_a_new_limit(data, tmp_path):
    ends = []
    for limit in ("--time-budget=0.005", "--target-loss=5", "--target-loss=5.1", "--target-loss=0"):
        train(data, tmp_path, limit, "--max-train-steps=60", "--eval-every=10")
        final = metrics(tmp_path)
        ends.append((final["status"], final["finished_by"], final["steps_completed"]))
    reasons = ["time_budget", "target_loss", "target_loss", "steps"]
    assert [end[:2] for end in ends] == [("completed", reason) for reason in reasons]
    assert ends[0][2] < ends[1][2] == ends[2][2] < ends[3][2] == len(history(tmp_path)) == 60


def test_a_gpu_that_is_not_there_is_no_cpu_run(data, tmp_path):
    assert "--device cpu" in refusal(train(data, tmp_path / "run", "--device=cuda", ok=False, CUDA_VISIBLE_DEVICES=""))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_copy_trains_from_the_playbooks_root(data, tmp_path, alone):
    train(data, tmp_path / "run", *EXACT, program=shutil.copy(TRAINER, tmp_path))
    assert losses(tmp_path / "run") == losses(alone[0])


@pytest.mark.slow
def test_the_one_file_in_a_run_folder_trains_anywhere(data, tmp_path, alone):
    train(data, tmp_path / "run", *EXACT, program=shutil.copy(alone[0] / "trainer.py", tmp_path), cwd=tmp_path)
    assert losses(tmp_path / "run") == losses(alone[0])


@pytest.mark.slow
def test_gpt2_tokens_give_bits_per_byte_and_samples(gpt2, text, tmp_path):
    data = prepare(text, tmp_path / "data", "--tokenizer=gpt2", "--train-tokens=5000", "--val-tokens=600")
    train(data, tmp_path / "run", "--max-train-steps=2", TIKTOKEN_CACHE_DIR=None)
    final = metrics(tmp_path / "run")
    assert 2.5 < final["val_loss"] / math.log(2) / final["bits_per_byte"] < 5  # bytes per token
    assert run(sys.executable, "train", "sample", tmp_path / "run", "--prompt=Héllo", "--tokens=40").stdout.startswith(
        "Héllo"
    )


@pytest.mark.slow
def test_wandb_goes_offline_without_a_route_and_keeps_its_id(data, tmp_path):
    secret = "0123456789" * 4
    env = {"WANDB_API_KEY": secret, "WANDB_BASE_URL": "http://127.0.0.1:1", "WANDB_MODE": None}
    env |= {"FAULT": "SIGTERM", "FAULT_STEPS": 3}
    for _ in range(2):
        assert "wandb: offline" in train(data, tmp_path, *EXACT, program=PROGRAMS / "faulty.py", **env).stdout
    starts = sorted(tmp_path.glob("wandb/offline-run-*"))
    assert len(starts) == 2 and len({path.name.rsplit("-", 1)[1] for path in starts}) == 1
    assert b"train/loss" in next(starts[1].glob("*.wandb")).read_bytes()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_login_is_found_by_wandb_and_a_silent_server_leaves_an_offline_run(data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        env = {"WANDB_BASE_URL": f"http://{address}", "WANDB_MODE": None, "HOME": tmp_path}
        assert "wandb" not in train(data, tmp_path / "before", *EXACT, **env).text
        run(sys.executable, "-c", "import wandb; wandb.login(key='0123456789' * 4, verify=False)", **env)
        log = train(data, tmp_path / "run", *EXACT, "--wandb_group=ours", **env).stdout
    assert "warning: wandb's server, 127.0.0.1, does not answer" in log and "wandb: offline" in log
    logged = next(tmp_path.glob("run/wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"val/loss" in logged and b"ours" in logged


@pytest.mark.parametrize(
    "body", ["raise RuntimeError('broken')", pytest.param("import time; time.sleep(600)", marks=pytest.mark.slow)]
)
def test_a_broken_wandb_does_not_stop_a_run(data, tmp_path, body):
    (tmp_path / "wandb.py").write_text(body)
    start = time.monotonic()
    train(data, tmp_path / "run", *EXACT, WANDB_MODE="offline", PYTHONPATH=tmp_path)
    assert metrics(tmp_path / "run")["status"] == "completed" and time.monotonic() - start < 300


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], True),
        (["--row-multiple=512"], True),
        (["--row-multiple=512", "--total-batch-size=1048576"], False),
        (["--eval-tokens=500000"], False),
        (["--seq-len=4096"], False),
    ],
)
def test_fewer_validation_tokens_or_a_longer_context_are_not_the_records_scoring(flags, expected):
    cfg, _ = parse_config(flags, gpt.Config)
    assert is_scored_as_the_records(cfg) == expected
