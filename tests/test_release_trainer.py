"""The trainer against that of the first release: the same bits, the same names, and its run folders."""

import dataclasses
import inspect
import json
import shutil
import signal
import sys

import pytest
import torch
import train_gpt as gpt
from safetensors.torch import load_file
from support import SMALL, history, losses, metrics, refusal, run, train
from trainers import CPU, some_rows

FLAGS = ["--n-layer=4", "--max-train-steps=12", "--eval-every=3", "--eval-tokens=512", "--device-batch-size=6"]


@pytest.fixture(scope="module")
def old(release):
    return gpt.import_trainer(release / "train/train_gpt.py", "released_train_gpt")


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """A trainer takes the signals of its process."""
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def train_here(module, data, folder, *flags, stop_at=None):
    cfg = module.parse_config([*SMALL, *FLAGS, f"--input-bin={data}", f"--run-dir={folder}", *flags])[0]

    class Stopping(module.Trainer):
        def poll(self, step, wish=False):
            self.stop_requested = step == stop_at
            return super().poll(step, wish)

    trainer = Stopping(cfg, module.World(CPU))
    trainer.run()
    trainer.claim.close()


def final_state(folder):
    return load_file(folder / "checkpoints/step_000000012/state.safetensors")


@pytest.mark.parametrize("recipe", ["tiny", "slow", "two_hour", "nanochat"])
def test_a_recipe_gives_the_same_bits_and_its_old_command_resumes_it(old, data, tmp_path, recipe):
    train_here(old, data, tmp_path / "then", f"--recipe={recipe}")
    train_here(gpt, data, tmp_path / "now", f"--recipe={gpt.OLD_RECIPES.get(recipe, recipe)}")
    train_here(old, data, tmp_path / "resumed", f"--recipe={recipe}", stop_at=4)
    for stop_at in (8, None):  # the second time, config.json is of the present version
        train_here(gpt, data, tmp_path / "resumed", f"--recipe={recipe}", stop_at=stop_at)
    for name in ("now", "resumed"):
        torch.testing.assert_close(final_state(tmp_path / name), final_state(tmp_path / "then"), atol=0, rtol=0)
        assert losses(tmp_path / name) == losses(tmp_path / "then")
        assert metrics(tmp_path / name)["scores"] == metrics(tmp_path / "then")["scores"]
    assert metrics(tmp_path / "then").keys() <= metrics(tmp_path / "now").keys()
    assert history(tmp_path / "then")[-1].keys() <= history(tmp_path / "now")[-1].keys()

    model, phase, _ = old.load_model(tmp_path / "then/model.safetensors", CPU)
    assert torch.equal(
        gpt.load_model(tmp_path / "then")[0].token_losses(some_rows(), gpt.Phase(*phase)),
        model.token_losses(some_rows(), phase),
    )


def test_an_old_run_with_its_own_recipe_resumes_on_two_ranks(old, data, tmp_path):
    (tmp_path / "my.toml").write_text('extends = "slow"\nweight_decay = 1')
    flags = [f"--recipe={tmp_path}/my.toml", *FLAGS]
    train_here(old, data, tmp_path / "run", *flags, stop_at=5)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert "resumed from step 5" in train(data, tmp_path / "run", *flags, ranks=2, SLOWRUN_MG_GROUPS=None).stdout
    config = json.loads((tmp_path / "run/config.json").read_text())["config"]
    assert (config["mg_every"], config["dropout"], metrics(tmp_path / "run")["status"]) == (0, 0.1, "completed")
    assert "--mg-every was 0, now 1" in refusal(train(data, tmp_path / "copy", *flags, "--mg-every=1", ok=False))


@pytest.mark.slow
def test_old_chains_are_resumed_and_mixed(release, data, tmp_path):
    flags = ["--recipe=unlimited", "--num-epochs=4", "--max-train-steps=4"]
    (tmp_path / "chain_0").mkdir()
    (tmp_path / "chain_0/STOP").touch()
    train(data, tmp_path / "chain_0", *flags, program=release / "train/chain.py")
    train(data, tmp_path / "chain_1", *flags, "--chain=1", program=release / "train/chain.py")
    assert "resumed from step 1" in train(data, tmp_path / "chain_0", *flags, program="train/chain.py").stdout
    train(data, tmp_path, *flags, program="train/ensemble.py")
    assert metrics(tmp_path)["ensemble_members"] == 4
    assert run(sys.executable, "train/sample.py", tmp_path, "--tokens=5", "--prompt=A").stdout.startswith("A")


def accepts_old_calls(then, now):
    """The same parameters in the same order, and defaults for any more."""
    old_ones, new_ones = (list(inspect.signature(f).parameters.values()) for f in (then, now))
    same = all(
        a.kind == b.kind and (a.name in (b.name, "self") or a.kind == a.VAR_POSITIONAL)
        for a, b in zip(old_ones, new_ones[: len(old_ones)], strict=True)
    )
    return same and all(p.default is not p.empty for p in new_ones[len(old_ones) :])


def test_public_names_and_signatures_remain(old):
    for name, then in vars(old).items():
        if name.startswith("_") or inspect.ismodule(then):
            continue
        now = getattr(gpt, name)
        if getattr(then, "__module__", "") != old.__name__:
            continue
        if inspect.isclass(then):
            for member, method in vars(then).items():
                if inspect.isfunction(method) and (member == "__init__" or not member.startswith("_")):
                    generated = member == "__init__" and dataclasses.is_dataclass(then)
                    if generated and name == "Config":
                        assert vars(then()).keys() <= vars(now()).keys()
                    else:
                        assert accepts_old_calls(method, getattr(now, member)), f"{name}.{member}"
        elif inspect.isfunction(then):
            assert accepts_old_calls(then, now), name
