"""What only a CUDA GPU can show. One is enough."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import (
    PROGRAMS,
    SMALL,
    environ,
    free_port,
    kill_tree,
    losses,
    metrics,
    run,
    train,
    train_command,
)

import train_gpt as gpt
from harness.attention import ATTENTION, installed_version
from harness.flags import parse_config
from harness.kernel_choice import choose_kernels, impossible, kernels_for_all
from harness.ranks import World, capability_of
from harness.trials import run_trial, trial_config, whole_step_config
from programs import benchmark

pytestmark = pytest.mark.gpu
GPU = World(torch.device("cuda", 0))
WIDE = ["--n-embd=128", "--seq-len=128", "--total-batch-size=2048"]
EXACT = ["--dropout=0", "--max-train-steps=6", "--compile=off", "--tune=off"]


def full_size(*flags):
    return parse_config(flags, gpt.Config)[0]


def problem_in_a_trial(cfg, path, whole_step=False):
    return run_trial(gpt.Engine, cfg, path, GPU.device, 600, whole_step).problem


def engine_for(*flags):
    cfg = full_size(*flags)
    return gpt.Engine(cfg, 257, kernels_for_all(cfg, GPU), GPU)


@pytest.mark.parametrize("compile", ["auto", "off"])
@pytest.mark.parametrize("recipe", ["tiny", "two_hour", "nanochat"])
def test_the_fast_paths_agree_with_the_plain_ones(recipe, compile):
    cfg = full_size(f"--recipe={recipe}", f"--compile={compile}")
    kernels = kernels_for_all(cfg, GPU)
    assert kernels == choose_kernels(cfg, capability_of(GPU.device)), "a trial failed"
    results = list(benchmark.check_fast_kernels(cfg, kernels, GPU.device))
    assert all(passed for *_, passed in results), results


@pytest.mark.parametrize("name", ATTENTION)
def test_each_installed_attention_kernel_passes_its_trial(name):
    cfg = full_size()
    path = replace(kernels_for_all(cfg, GPU), windows=name, fp8=False, joined_products=True, weight_copies=True)
    package = ATTENTION[name].package
    if why_not := impossible(path, cfg, capability_of(GPU.device)):
        pytest.skip(why_not)
    if package and not installed_version(package):
        pytest.skip(f"needs EXTRAS={name}")
    assert not problem_in_a_trial(trial_config(cfg, 8, 2, False), path)


@pytest.mark.parametrize("flag", ["--fp8-layers", "--doc-attention", "--copy-pointer"])
def test_an_option_passes_its_trial(flag):
    if flag == "--fp8-layers" and capability_of(GPU.device) < 8.9:
        pytest.skip("needs a GPU with fp8")
    cfg = full_size(flag)
    path = replace(kernels_for_all(cfg, GPU), fp8=False)
    assert not problem_in_a_trial(trial_config(cfg, 8, 2, False), path)


@pytest.mark.parametrize("recipe", ["tiny", "slow"])
def test_the_fused_kernels_pass_their_trial_and_a_whole_step(recipe):
    cfg = full_size(f"--recipe={recipe}")
    path = replace(kernels_for_all(cfg, GPU), fused_sums=True, fused_norms=True, weight_copies=True)
    if why_not := impossible(path, cfg, capability_of(GPU.device)):
        pytest.skip(why_not)
    layers = trial_config(cfg, 8, 2, False)
    assert not problem_in_a_trial(layers, replace(path, fp8=False))
    assert not problem_in_a_trial(whole_step_config(cfg, layers, 50257), path, whole_step=True)


def test_the_compiled_muon_agrees_with_the_plain_one():
    engine = engine_for("--n-layer=2")
    if not engine.model.kernels.compile:
        pytest.skip("nothing is compiled on this GPU")
    engine.optimizer.check_compiled_rules(engine.model.trial_phase(whole_step=True))
    assert engine.optimizer.is_compiled
    assert gpt.Muon.apply in engine.model.functions


def test_a_step_never_waits_for_the_gpu():
    engine, rows = engine_for(*SMALL, *WIDE, "--grad-clip=1", "--device-batch-size=8"), torch.randint(257, (16, 129))
    phase = gpt.Phase(offsets=(0.5, 0.25), meta_step=0.5)
    engine.step(rows, 16, phase, 0)
    torch.cuda.set_sync_debug_mode("default" if engine.model.kernels.precision == "fp16" else "error")
    try:
        results = engine.step(rows, 16, phase._replace(step=1), 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results.isfinite().all()


def test_a_step_that_runs_out_of_memory_is_redone_in_smaller_parts():
    flags = ["--n-layer=4", "--n-embd=256", "--seq-len=1024", "--total-batch-size=32768", *EXACT]
    rows, engine = torch.randint(257, (32, 1025)), engine_for(*flags)
    torch.cuda.reset_peak_memory_stats()
    whole, micro = engine.gradients(rows, 32, gpt.Phase(), 0), engine.micro
    allowed = (torch.cuda.max_memory_allocated() + torch.cuda.memory_allocated()) / 2
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        torch.testing.assert_close(engine.gradients(rows, 32, gpt.Phase(), 0), whole, rtol=0.02, atol=0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert engine.micro < micro


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_run_moves_from_a_cpu_to_the_precisions_of_older_gpus(data, tmp_path, precision):
    train(data, tmp_path / "cpu", *EXACT)
    train(data, tmp_path / "moved", *EXACT, program=PROGRAMS / "faulty.py", FAULT="SIGTERM", FAULT_STEPS=2)
    log = train(data, tmp_path / "moved", *EXACT, "--device=cuda", f"--precision={precision}").stdout
    assert "resumed from step 3" in log and metrics(tmp_path / "moved")["device"] == "cuda"
    assert losses(tmp_path / "moved") == pytest.approx(losses(tmp_path / "cpu"), abs=0.02)


def test_two_ranks_over_nccl_train_and_resume_as_one_does(data, tmp_path):
    """Told that they are on different hosts, two ranks can share a GPU."""
    flags = [*EXACT, "--device=cuda", "--precision=fp32", "--mg-groups=2", "--device-batch-size=3", "--hang-timeout=60"]
    train(data, tmp_path / "one", *flags)
    for _ in range(2):
        env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NCCL_SOCKET_IFNAME": "lo"}
        env |= {"NCCL_IB_DISABLE": 1, "FAULT": "SIGTERM", "FAULT_STEPS": 2}
        command = train_command(data, tmp_path / "two", *flags, program=PROGRAMS / "faulty.py")
        ranks = [subprocess.Popen(command, env=environ(**env, RANK=i, NCCL_HOSTID=f"host{i}")) for i in range(2)]
        try:
            assert [rank.wait(300) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                kill_tree(rank.pid)
    assert metrics(tmp_path / "two")["world_size"] == 2
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-3)


def test_a_job_trains_and_is_verified_and_sampled(box):
    # Each trial takes half a minute, and the other tests have tried what these flags leave out.
    few_trials = ["--attention=flex", "--fused-norms=on", "--joined-products=off", "--compiler-tuning=off"]
    length = ["--mg-groups=2", "--num-epochs=8", "--checkpoint-every=50"]
    box("train_tiny", "--", *SMALL, *WIDE, *few_trials, *length, NUM_GPUS=1, RUN_NAME="run")
    final = metrics(box.runs / "run")
    assert final["val_loss"] < final["initial_val_loss"] - 2
    assert "trial: " in box.log() and not final["trials"][-1]["problem"]
    assert final["paths"][0]["fp8"] == (capability_of(GPU.device) >= 9)
    box("verify", "--require-cuda")
    assert len(box("sample").stdout) > 100


def test_an_ensemble_is_trained_and_scored(box):
    flags = [*SMALL, "--num-epochs=4", "--device-batch-size=16", *EXACT[2:]]
    box("train_unlimited", "--", *flags, NUM_GPUS=1, CHAINS=2, RUN_NAME="run")
    final = metrics(box.runs / "run")
    assert final["device"] == "cuda" and final["val_loss"] < final["initial_val_loss"] - 1


def test_the_node_check_names_the_gpu():
    report = run(sys.executable, "train", "check-node", "--device=cuda", SLOWRUN_INTERNET=0).stdout
    assert torch.cuda.get_device_name() in report and "all-reduce among 1" in report
