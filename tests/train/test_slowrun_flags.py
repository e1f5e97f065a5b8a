"""The flags of Slowrun's own scripts: each is taken, and acts."""

import json
import re
from dataclasses import asdict

import pytest
import torch
from support import history, metrics, refusal, train
from support.trainers import config, engine_for, some_rows

import train_gpt as gpt
from harness.batches import Loader
from harness.data import Data
from harness.errors import UserError
from harness.flags import parse_config
from programs import chain

SPELT_OUT = {
    "tiny": "--warmup-ratio 0 --warmdown-ratio 0.4 --unembedding-lr 0.001 --wd-phase1-epoch 2 --wd-phase2-epoch 8 "
    "--wd-mid 0.1 --wd-end 0.93 --swa-last-epochs 4 --update-ema-every 10 --ema-decay-per-epoch 0.15 "
    "--num-iterations 2 --min-iterations 1 --iteration-schedule late-transition --iteration-transition-ratio 0.3 "
    "--xsa-mode all --mtp-predict 3 --mtp-anneal-frac 0.66 --patience -1 "
    "--mg-every 1 --mg-plastic mlp --mg-step-norm 0.5 --mg-step-schedule const",
    "slow": "--warmdown_ratio 0.2 --mtp-weight 0.3 --dupe-start-epoch 7 --dupe-layers-start 15 --dupe-layers-end 21 "
    "--dupe-loops 2 --logit-avg 3 --logit-avg-mode both --swa-last-epochs 3 --mg-plastic matrix_all",
    "two_hour": "--window-schedule 1-6:256,768;7-13:768,1792;14-22:1280,2048 --dupe-start-epoch 14 --logit-avg 11",
}


def full_size(flags):
    return parse_config(flags.split(), gpt.Config)[0]


def rules_of(flags):
    return gpt.update_rules(full_size(flags), torch.float32)


def schedule_of(flags):
    """Of 100 steps to an epoch."""
    return gpt.Schedule(full_size(flags), 25600, 0)


@pytest.mark.parametrize("recipe", SPELT_OUT)
def test_their_defaults_spelt_out_are_the_recipe(recipe):
    assert asdict(full_size(f"--recipe {recipe} {SPELT_OUT[recipe]}")) == asdict(full_size(f"--recipe {recipe}"))


def test_learning_rate_flags():
    at = schedule_of("--warmup-ratio 0.1 --warmdown-ratio 0.2 --swa-last-epochs 0").at
    assert [at(t).lr for t in (0, 74, 149, 150, 1200, 1350)] == pytest.approx([1 / 150, 0.5, 1, 1, 1, 0.5])
    assert rules_of("--unembedding-lr 0.01")["head"].lr == pytest.approx(0.008)


def test_their_epochs_do_not_scale_with_the_run():
    flags = "--num-epochs 30 --wd-phase1-epoch 3 --wd-phase2-epoch 5 --wd-mid 0.2 --wd-end 1.2 --swa-last-epochs 2"
    schedule = schedule_of(flags)
    assert [schedule.at(t).weight_decay for t in (300, 400, 500, 3000)] == pytest.approx([0.8, 0.5, 0.2, 1.2])
    assert schedule.averaged == [2900, 3000]
    assert schedule_of("--num-epochs 4 --wd-phase1-epoch 2 --wd-phase2-epoch 8").at(350).weight_decay == pytest.approx(
        0.8 - 0.7 * 1.5 / 6
    )
    flags = "--dupe-start-epoch 3 --dupe-layers-start 1 --dupe-layers-end 3 --dupe-loops 1 --logit-avg 2"
    schedule = schedule_of(f"--recipe slow --num-epochs 5 --n-layer 7 {flags} --window-schedule 1-1:8,16;2-5:8,99")
    assert [schedule.at(t).reuse for t in (199, 200)] == [False, True] and schedule.averaged == [400, 500]
    assert gpt.layer_order(schedule.cfg, True) == [0, 1, 2, 1, 2, 3, 4, 5, 6]
    assert [gpt.window_sizes(schedule.cfg, schedule.at(t).stage) for t in (99, 100)] == [[8, 16], [8, 99]]


def test_recurrence_flags():
    assert [schedule_of("--iteration-transition-ratio 0.5").at(t).reuse for t in (749, 750)] == [False, True]
    assert schedule_of("--iteration-schedule constant").at(0).reuse
    model, calls = engine_for("--num-iterations=4", "--min-iterations=2").model, []
    model.run_block = lambda block, x, *_: calls.append(torch.is_grad_enabled()) or x
    for reuse in (False, True):
        model(some_rows(1, 8), gpt.Phase(reuse=reuse))
    assert calls[::2] == [False, True, False, False, False, True]


def test_model_and_loss_flags():
    for mode, layers in (("all", 8), ("first6", 6), ("off", 0)):
        blocks = engine_for("--n-layer=8", f"--xsa-mode={mode}").model.blocks
        assert [block.attn.xsa is not None for block in blocks] == [True] * layers + [False] * (8 - layers)
    assert rules_of("--recipe slow --xsa-mode all")["xsa"].lr > 0
    at = schedule_of("--mtp-predict 4 --mtp-anneal-frac 0.6").at
    assert (at(0).offsets, at(450).offsets) == ((0.5, 0.25, 0.125), pytest.approx((0.5, 0.125, 0)))
    assert schedule_of("--mtp-predict 1").at(0).offsets == ()
    assert full_size("--mtp-weight 0.2").mtp_block == 0.2


def test_ema_flags():
    assert schedule_of("--update-ema-every 5 --ema-decay-per-epoch 0.5").ema_decay == pytest.approx(0.5 ** (5 / 100))
    assert not full_size("--update-ema-every 0 --ema-decay-per-epoch 0.5").ema


def test_without_the_document_shuffle_only_the_rows_order_changes(data):
    for flag, same_rows in (("--no-doc-shuffle", True), ("--doc-shuffle", False)):
        cfg = config(f"--input-bin={data}", "--row-multiple=1", flag)
        loader = Loader(cfg, Data(cfg))
        first, second = (loader.rows(range(start, start + 1212)).tolist() for start in (0, 1212))
        assert first != second and (sorted(first) == sorted(second)) == same_rows


@pytest.mark.slow
def test_names_results_and_the_probability_average(data, tmp_path):
    kept = [f"--logit-avg-dir={tmp_path}/kept", "--logit-avg-mode=weighted", "--recipe=slow", "--mg-every=0"]
    flags = [*kept, "--total-batch-size=8192", "--num-epochs=3", "--logit-avg=2"]
    train(data, tmp_path / "run", *flags, "--run=mine", f"--save-result={tmp_path}/a.json")
    final = metrics(tmp_path / "run")
    assert json.loads((tmp_path / "a.json").read_text()) == final and final["run"] == "mine"
    assert "equal_mixture" not in final["scores"] and len(list(tmp_path.glob("kept/step_*"))) == 2
    train(data, tmp_path / "other", *flags, "--eval-logit-avg", f"--output_json={tmp_path}/b.json")
    again = json.loads((tmp_path / "b.json").read_text())["scores"]
    assert again == {"recent_mixture": pytest.approx(final["scores"]["recent_mixture"], abs=1e-3)}
    assert not (tmp_path / "other").exists()
    tokens = torch.load(data / "fineweb_train.pt", weights_only=True)["tokens"]
    torch.save(tokens[:5000].clone(), tmp_path / "seen.pt")
    torch.save(tokens[-5000:].clone(), tmp_path / "rest.pt")
    flags_for_seen = [*flags, "--eval-logit-avg", f"--input-val-bin={tmp_path}/seen.pt"]
    message = refusal(train(tmp_path / "rest.pt", tmp_path / "other", *flags_for_seen, ok=False))
    assert "run, which this run starts from, was trained on 100% of" in message
    assert "another run's snapshots" in refusal(train(data, tmp_path / "other", *flags, ok=False))
    assert full_size("--run-name x --wandb_group g").run_dir == "runs/x"


@pytest.mark.slow
def test_patience_finishes_a_run_that_no_longer_improves(data, tmp_path):
    log = train(data, tmp_path, "--lr-multiplier=0", "--total-batch-size=8192", "--mg-every=0", "--patience=2").stdout
    assert metrics(tmp_path)["finished_by"] == "patience" and sum("val/loss" in row for row in history(tmp_path)) == 3
    assert re.search(r"\nTotal training time: [\d.]+m\nMin val Loss: 5\.\d+\n$", log)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--dupe-loops 1", "use --reuse replay"),
        ("--recipe slow --iteration-transition-ratio 0.2", "use --reuse recurrence"),
        ("--recipe nanochat --num-iterations 500", "--max-train-steps"),
        ("--recipe nanochat --num-epochs 2", "use --tokens-per-parameter 0"),
        ("--recipe slow --wd-mid 0.1", "use --weight-decay and --wd-knots"),
        ("--recipe slow --update-ema-every 5", "use --ema"),
        ("--recipe slow --mtp-anneal-frac 0.5", "use --mtp-predict"),
        ("--recipe two_hour --mg-step-norm 0.3", "use --mg-every 1"),
        ("--logit-avg-mode equal", "use --logit-avg N"),
        ("--recipe nanochat --swa-last-epochs 1", "--num-epochs N"),
        ("--recipe slow --dupe-layers-end 31", "at most 30"),
        ("--window-schedule 2-6:256,768", "FIRST-LAST:SHORT,LONG"),
        ("--min-iterations 3", "is over --num-iterations"),
        ("--unembeding-lr 1", r"did you mean --unembedding-lr \(peak learning rate of the head\)\?$"),
        ("--output-lr 1", "see --lr-multiplier, --matrix-lr, --embedding-lr, --head-lr"),
        ("--banana 1", "--help lists them$"),
    ],
)
def test_one_that_cannot_apply_names_what_to_use(flags, advice):
    with pytest.raises(UserError, match=advice):
        full_size(flags)


@pytest.mark.parametrize("flag", ["--warmdown-ratio=0.5", "--decay-power=2", "--swa-epochs=2", "--eval-every=9"])
def test_a_chain_refuses_the_flags_of_the_schedule_that_it_replaces(flag):
    with pytest.raises(UserError, match="would do nothing in this program: use --cycle"):
        parse_config(["--recipe=unlimited", flag], chain.ChainConfig)


@pytest.mark.parametrize(
    ("kind", "lines", "advice"),
    [
        (gpt.Config, 'extends = "nanochat"\nnum_epochs = 2', "use --tokens-per-parameter 0"),
        (gpt.Config, 'extends = "two_hour"\nmg_step_norm = 0.3', "use --mg-every 1"),
        (chain.ChainConfig, 'extends = "unlimited"\nwarmdown_ratio = 0.55', "use --cycle-lr-fall"),
    ],
)
def test_a_setting_of_a_users_recipe_must_act_as_a_flag_must(tmp_path, kind, lines, advice):
    (tmp_path / "my.toml").write_text(lines)
    flags = [f"--recipe={tmp_path}/my.toml", f"--run-dir={tmp_path}"]
    with pytest.raises(UserError, match=f"my.toml: .* would do nothing .*{advice}"):
        parse_config(flags, kind)
    (tmp_path / "config.json").write_text('{"schema_version": 2}')
    assert parse_config(flags, kind), "a run that has begun goes on"


@pytest.mark.parametrize(
    ("lines", "flags"),
    [
        ('extends = "nanochat"\nnum_epochs = 2\ntokens_per_parameter = 0', ""),
        ('extends = "two_hour"\nmg_step_norm = 0.5', ""),
        ('extends = "tiny"\nmg_step_norm = 0.3', "--mg-every 0"),
    ],
)
def test_a_recipe_may_repeat_a_setting_or_have_its_feature_turned_off(tmp_path, lines, flags):
    (tmp_path / "my.toml").write_text(lines)
    cfg = full_size(f"--recipe {tmp_path}/my.toml {flags}")
    assert not cfg.mg_every


def test_chains_and_recipes_name_what_to_use_too(tmp_path):
    with pytest.raises(UserError, match="use --cycle-wd-start"):
        parse_config(["--recipe=unlimited", "--wd-end=1"], chain.ChainConfig)
    (tmp_path / "my.toml").write_text("unembedding_lr = 0.5\nwd_mid = 0.2")
    with pytest.raises(UserError, match="command line only. Here, set wd_knots"):
        full_size(f"--recipe {tmp_path}/my.toml")
    (tmp_path / "my.toml").write_text("# nothing yet\n")
    with pytest.raises(UserError, match="is empty"):
        full_size(f"--recipe {tmp_path}/my.toml")
