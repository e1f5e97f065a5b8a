"""An edited copy of the trainer, and other people's trainers, as TRAINER."""

import json
import re
import shutil

import pytest
from support import BRIEF, PROGRAMS, ROOT, SMALL, TRAINER, history, losses, metrics, run, train
from support.token_sets import noisy_conversations, write_conversations
from support.trainers import after, write_copy

from launch.config.trainers import is_copy

COSINE = ("F.silu(", "torch.cos(")
ACTIVATION = "            hidden = F.silu(gate) * up"
LOOKS_AHEAD = "hidden = hidden + hidden.roll(-1, dims=1)"
GREEDY = ["--temperature=0", "--tokens=30", "--prompt=The "]


def documented_edits():
    """Each diff of docs/guides/try-an-idea.md, as its text before and after."""
    edits = []
    for block in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/guides/try-an-idea.md").read_text(), re.DOTALL):
        lines = block.splitlines(keepends=True)
        edits.append(tuple("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-"))
    return edits


@pytest.mark.slow
@pytest.mark.parametrize("module", ["harness/batches.py", "programs/chain.py"])
def test_an_edit_to_the_harness_of_another_checkout_is_not_passed_over(module, box, data):
    other = shutil.copytree(ROOT / "train", box.folder / "other/train", ignore=shutil.ignore_patterns("__pycache__"))
    with open(other / module, "a") as file:
        file.write("CURRICULUM = True\n")
    printed = box.refuses("train_tiny", "--", *BRIEF, TRAINER=other / "train_gpt.py", DATA_DIR=data)
    assert f"{module} is not as in" in printed


def checkout_in(folder):
    for name in ("launch", "slurm", "train"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for script in ROOT.glob("*.sh"):
        shutil.copy(script, folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("change", [".clamp(max=6)", " * 0.99"])
def test_an_edit_to_the_harness_that_changes_the_validation_loss_is_refused(box, data, change):
    checkout = checkout_in(box.folder / "checkout")
    engine = checkout / "train/harness/engine.py"
    write_copy(engine, ("return world.sum(losses)", f"return world.sum(losses){change}"), original=engine)
    result = box("train_tiny", "--", *BRIEF, root=checkout, DATA_DIR=data, RUN_NAME="run", ok=False)
    assert "not the cross-entropy of the model's logits" in result.text and not history(box.runs / "run")


@pytest.mark.slow
def test_so_is_one_that_scores_a_conversations_prompts(box, data):
    box("train_tiny", "--", *BRIEF, DATA_DIR=data, RUN_NAME="base")
    chats = write_conversations(box.folder / "chats", noisy_conversations(200, 1), noisy_conversations(20, 2))
    checkout = checkout_in(box.folder / "checkout")
    module = checkout / "train/harness/conversations.py"
    write_copy(module, ("return (last_opening > last_closing) & ", "return "), original=module)
    result = box("train", root=checkout, INIT_FROM="base", DATA_DIR=chats, RUN_NAME="run", ok=False)
    assert "would score other targets" in result.text and not history(box.runs / "run")


@pytest.mark.slow
def test_a_key_is_refused_wherever_it_would_reach_the_run_folder(box, data):
    login = f"\nif False:\n    wandb.login(key='{'3f' * 20}')\n"
    checkout = checkout_in(box.folder / "checkout")
    run("git", "init", checkout)
    run("git", "-C", checkout, "add", ".")
    for name in ("slurm/mine.py", "train/train_gpt.py", "train/harness/engine.py"):
        path = checkout / name
        before = path.read_text() if path.exists() else ""
        path.write_text(before + login)
        assert f"{name} seems to hold a key" in box.refuses("train_tiny", "--", *BRIEF, root=checkout, DATA_DIR=data)
        path.write_text(before)

    project = box.folder / "project"
    project.mkdir()
    write_copy(project / "a.py")
    (project / "b.py").write_text((project / "a.py").read_text() + login)
    (project / "arms.toml").write_text('[arms.a]\ntrainer = "a.py"\n[arms.b]\ntrainer = "b.py"\n')
    assert "b.py holds a key" in box.refuses("train_tiny", "--", *BRIEF, SWEEP=project / "arms.toml", DATA_DIR=data)


WRONG_ENSEMBLES = {
    "not the rows that its flags choose": ("self.data.val.length).tolist()", "self.data.val.length).tolist()[:-1]"),
    "could not repeat the ensemble's loss": ("(-losses).exp()", "(-losses / 1.1).exp()"),
    "a weight that is negative": (".softmax(0).clamp_min(1e-30)", ".softmax(0) * torch.tensor([2, 2, -0.1])"),
    "each with one fixed weight": (
        'self.sums["mixed"] += state.weights[newest] * self.checked_probabilities(newest)',
        'self.sums["mixed"] = self.sums["mixed"].maximum(self.checked_probabilities(newest))',
    ),
}


@pytest.mark.slow
def test_an_edited_ensemble_may_choose_its_weights_but_must_apply_them(box, data):
    checkout = checkout_in(box.folder / "checkout")
    ensemble = checkout / "train/programs/ensemble.py"
    write_copy(ensemble, (".softmax(0).clamp_min(1e-30)", ".mul(2).softmax(0)"), original=ensemble)
    flags = [*SMALL, "--num-epochs=6", "--max-train-steps=6", "--device=cpu"]
    printed = box("train_unlimited", "--", *flags, root=checkout, CHAINS=1, DATA_DIR=data, RUN_NAME="sound").text
    assert "self-check: passed" in printed and metrics(box.runs / "sound")["status"] == "completed"

    for number, (message, edit) in enumerate(WRONG_ENSEMBLES.items()):
        write_copy(ensemble, edit, original=ROOT / "train/programs/ensemble.py")
        folder = shutil.copytree(box.runs / "sound/chain_0", box.folder / f"wrong{number}/chain_0").parent
        result = train(data, folder, "--recipe=unlimited", *flags, program=[checkout / "train", "ensemble"], ok=False)
        assert message in result.stderr and not (folder / "ensemble.json").exists()


@pytest.mark.slow
def test_the_sums_of_a_wrong_ensemble_never_reach_a_verified_result(box, data):
    flags = [*SMALL, "--num-epochs=6", "--max-train-steps=6", "--device=cpu", "--checkpoint-every=1"]
    box.env |= {"CHAINS": 1, "DATA_DIR": data}
    box("train_unlimited", "--", *flags, RUN_NAME="control")

    checkout = checkout_in(box.folder / "checkout")
    ensemble = checkout / "train/programs/ensemble.py"
    right = "+= state.weights[newest] * self.checked_probabilities(newest)"
    wrong = "+= self.checked_probabilities(newest) / size"
    write_copy(ensemble, (right, wrong), original=ensemble)
    box("train_unlimited", "--", *flags, root=checkout, RUN_NAME="run", ok=False)
    refused = shutil.copytree(box.runs / "run", box.folder / "refused")

    box("resume", "run", SELF_CHECK=0)  # its chain has passed the self-check, with the same file
    assert "the self-check was skipped" in box("verify", "run", ok=False).stdout

    shutil.rmtree(box.runs / "run")
    bundle = refused.rename(box.runs / "run") / "trainer.py"
    bundle.write_text(bundle.read_text().replace(wrong, right))
    box("resume", "run")
    box("verify", "run")
    assert metrics(box.runs / "run")["scores"] == metrics(box.runs / "control")["scores"]


@pytest.mark.slow
def test_the_documented_edits_are_stopped_resumed_on_two_ranks_verified_and_sampled(box, data):
    edits = documented_edits()
    assert len(edits) == 7  # of the four ideas, in one copy
    copy = write_copy(box.folder / "idea/my_gpt.py", *edits)
    flags = [*SMALL, "--max-train-steps=40", "--device=cpu", "--rope-base=500", "--dropout=0"]
    box.slowly()
    process = box.start("train_tiny", "--", *flags, TRAINER="idea/my_gpt.py", RUN_NAME="idea")
    box.reaches("idea", 3)
    box("cancel", "idea")
    summary = process.communicate()[0]
    assert "a copy of train_gpt.py" in summary and "estimate" in summary and "has passed its self-check" in summary
    assert "so it is checked on the CPU" not in box.log()  # the job remembers that
    folder = box.runs / "idea"
    assert 3 <= metrics(folder)["steps_completed"] < 40

    box.brake.unlink()
    train(data, box.folder / "straight", *flags, "--no-self-check", program=copy)
    copy.write_text("raise SystemExit('edited since')")
    said = box("resume", "idea", NUM_GPUS=2).stdout
    assert f"has changed since it was submitted: {copy}. Edit {folder}/trainer.py" in said
    assert losses(folder) == pytest.approx(losses(box.folder / "straight"), abs=2e-3)
    assert all(row["train/objective"] != row["train/loss"] for row in history(folder))
    assert json.loads((folder / "config.json").read_text())["config"]["rope_base"] == 500

    box("verify", "idea")
    assert box("sample", "idea", *GREEDY).stdout.startswith("The ")
    (folder / "model.safetensors").unlink()
    assert "there are no weights" in box("verify", "idea", ok=False).stdout


@pytest.mark.slow
def test_a_copy_checks_its_own_flags_and_takes_every_recipe(box):
    flag = after('    seq_len: int = opt(2048, "context length", low=4)', 'gain: float = opt(1.0, "mine", low=0)')
    write_copy(box.folder / "idea/my_gpt.py", flag, after("import numpy as np", "from codec import MINE"))
    (box.folder / "idea/codec.py").write_text("MINE = 1")  # the harness has a file of that name too
    box.env |= {"TRAINER": "idea/my_gpt.py", "RUN_NAME": "idea", "SELF_CHECK": 0}
    assert "--gain" in box.refuses("train_tiny", "--", *BRIEF, SWEEP="gain=1,-1")
    dry = box("train_slow", "--", *BRIEF, SWEEP="recipe=tiny,slow", DRY_RUN=1)
    assert '"$JOB_DIR"/trainer.py' in dry.stdout and "--recipe=tiny" in dry.stdout and "--foreign" not in dry.stdout
    assert "export SLOWRUN_SELF_CHECK=0" in dry.stdout and "this run will not be verified" in dry.stderr


def test_an_edited_default_that_the_recipe_overrides_is_refused_until_a_flag_settles_it(box):
    write_copy(box.folder / "mine/my.py", ("matrix_lr: float = opt(0.04,", "matrix_lr: float = opt(0.004,"))
    settings = {"TRAINER": "mine/my.py", "DRY_RUN": 1, "SELF_CHECK": 0}

    message = box.refuses("train", "--", *BRIEF, RECIPE="cpu", **settings)
    advised = re.findall(r"give (--\S+\d)", message)
    assert "default of matrix_lr" in message and advised == ["--matrix-lr=0.004", "--matrix-lr=0.03"]
    for flag in advised:
        assert flag in box("train", "--", *BRIEF, flag, RECIPE="cpu", **settings).stdout
    box("train", "--", *BRIEF, RECIPE="tiny", **settings)


def test_so_is_one_that_would_stand_for_other_fields(box):
    write_copy(box.folder / "mine/my.py", ("depth: int = opt(0,", "depth: int = opt(2,"))
    settings = {"TRAINER": "mine/my.py", "DRY_RUN": 1, "SELF_CHECK": 0}
    flags = ["train", "--", "--seq-len=32", "--total-batch-size=512", "--device=cpu"]
    assert "give --depth=2" in box.refuses(*flags, **settings)
    box(*flags, "--depth=2", **settings)


def test_so_is_one_that_is_an_expression_or_that_only_one_point_lacks(box):
    write_copy(box.folder / "mine/my.py", ("matrix_lr: float = opt(0.04,", "matrix_lr: float = opt(2**-8,"))
    settings = {"TRAINER": "mine/my.py", "DRY_RUN": 1, "SELF_CHECK": 0, "SWEEP": "recipe=tiny,cpu"}
    assert "give --matrix-lr=0.00390625" in box.refuses("train", "--", *BRIEF, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["FORK_FROM", "INIT_FROM"])
def test_so_is_one_that_an_earlier_runs_setting_overrides(start, box, data):
    def with_gain(value):
        field = after('    seq_len: int = opt(2048, "context length", low=4)', f'gain: float = opt({value}, "mine")')
        write_copy(box.folder / "mine/my.py", field, after("            x = embedded", "x = x * self.cfg.gain"))

    settings = {"TRAINER": "mine/my.py", "SELF_CHECK": 0, "DATA_DIR": data}
    with_gain(1.0)
    box("train_tiny", "--", *BRIEF, "--gain=3", RUN_NAME="earlier", **settings)
    later = ["train", "--", "--max-train-steps=40", "--device=cpu"]
    settings |= {start: "earlier", "DRY_RUN": 1}
    box(*later, **settings)
    with_gain(2.0)
    assert "give --gain=2.0. For the other, give --gain=3.0" in box.refuses(*later, **settings)
    box(*later, "--gain=2", **settings)


LAST_RULE = '        "mtp_map": matrices,'
IDLE_EDITS = {  # the job, the edit, and what the message names
    "a shadowed key": ("train", after(LAST_RULE, '"blocks.0.attn.wq": AdamW(0.001),'), "move it above 'wq'"),
    "a shadowed pattern": ("train", after(LAST_RULE, '"mlp.*": AdamW(0.001),'), "move it above 'w1'"),
    "a shadowed wildcard": ("train", after(LAST_RULE, '"w[qk]": AdamW(0.001),'), "move it above 'wq'"),
    "a chain's phase": ("train_unlimited", ("            lr=lr,", "            lr=lr**2,"), "`lr` in"),
    "a repeated key": ("train", after('        "wo": matrices,', '"w3": AdamW(0.001),'), "'w3' twice"),
    "a chain's warm-up": ("train_unlimited", ("(step + 1) / warmup_steps", "step / warmup_steps"), "lr_factor"),
    "a chain's decay": ("train_unlimited", ("decay += cfg.swa_wd_rise", "decay -= cfg.swa_wd_rise"), "`decay` in"),
}


@pytest.mark.parametrize("name", IDLE_EDITS)
def test_an_edit_that_would_do_nothing_is_refused(name, box):
    job, edit, named = IDLE_EDITS[name]
    copy = write_copy(box.folder / "mine/my.py", edit)
    assert named in box.refuses(job, "--", *SMALL, "--device=cpu", TRAINER=copy, DRY_RUN=1, SELF_CHECK=0)


@pytest.mark.slow
def test_so_is_such_an_edit_of_the_shipped_file_itself(box):
    checkout = checkout_in(box.folder / "checkout")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", *words, cwd=checkout)
    write_copy(checkout / "train/train_gpt.py", ("matrix_lr: float = opt(0.04,", "matrix_lr: float = opt(0.004,"))
    assert "give --matrix-lr=0.004" in box.refuses("train", "--", *BRIEF, root=checkout, RECIPE="cpu", DRY_RUN=1)


def test_a_copy_is_told_from_other_programs(tmp_path, release, second_release):
    assert all(is_copy(str(root / "train/train_gpt.py")) for root in (ROOT, release, second_release))
    assert not any(is_copy(str(path)) for path in PROGRAMS.glob("*.py"))
    (tmp_path / "bare.py").write_text(re.sub(r"# Version: .*", "", TRAINER.read_text()).replace("Trainer", "Loop"))
    assert is_copy(str(tmp_path / "bare.py"))
    for text in ("from harness import run\nrun()", "FORMAT_VERSION = 1\nclass Trainer: ..."):
        (tmp_path / "theirs.py").write_text(text)
        assert not is_copy(str(tmp_path / "theirs.py"))


def test_submission_says_what_a_copy_lacks(box, second_release):
    def warnings(copy):
        said = box("train_tiny", TRAINER=copy, CHECK_TRAINER=0, DRY_RUN=1).stderr
        assert "the job runs it before it trains" in said
        return re.findall(r"^warning +(.*)", said, re.MULTILINE)

    copy = write_copy(box.folder / "idea/my_gpt.py", COSINE)
    assert warnings(copy) == []
    copy.write_text(re.sub(r"# Version: \w+", "# Version: 0123456789ab", copy.read_text()))
    (line,) = warnings(copy)
    assert "is behind" in line and "bash submit.sh merge idea/my_gpt.py" in line
    (line,) = warnings(write_copy(copy, original=second_release / "train/train_gpt.py"))
    assert "gets no fixes" in line and "CHANGELOG.md" in line


@pytest.mark.slow
def test_a_failed_self_check_stops_a_submission_and_a_resume_until_the_bundle_is_fixed(box):
    crash = "assert not os.environ.get('SLOWRUN_RUN_DIR'), 'only in a job'"
    copy = write_copy(box.folder / "idea/my_gpt.py", after(ACTIVATION, LOOKS_AHEAD, crash))
    words = ["train_tiny", "--", *BRIEF, "--max-train-steps=4"]
    box.env |= {"TRAINER": "idea/my_gpt.py", "RUN_NAME": "run", "TORCHRUN": 0}
    message = box.refuses(*words, SWEEP="seed=1,2", DRY_RUN=1)
    assert f"{copy} fails its self-check with the flags of seed=1" in message and "SELF_CHECK=0" in message

    said = box(*words, SELF_CHECK=0, ok=False).text
    line = [text.strip() for text in copy.read_text().splitlines()].index(crash) + 1
    assert "will not be verified" in said and f'File "my_gpt.py", line {line}' in said
    folder = box.runs / "run"
    assert [path.name for path in (folder / "code/train").iterdir()] == ["ray_entry.py"]
    assert not (folder / "project/my_gpt.py").exists()

    bundle = folder / "trainer.py"
    write_copy(bundle, (crash, "pass"), original=bundle)
    assert f"{bundle} fails its self-check" in box.refuses("resume", SELF_CHECK=1)
    assert json.loads((folder / "run.json").read_text())["submission"] == 1

    write_copy(bundle, (LOOKS_AHEAD, "pass"), original=bundle)
    shutil.copy(copy, folder / "project")
    said = box("resume", SELF_CHECK=1).stdout
    assert f"{bundle} was edited, and the run continues with that edit" in said and "has passed its self-check" in said
    assert f"project/my_gpt.py was edited, but the job does not run it. The copy that counts is {bundle}" in said
    assert metrics(folder)["status"] == "completed"


@pytest.mark.slow
def test_a_copy_that_cannot_be_imported_is_refused_with_its_line(box):
    copy = write_copy(box.folder / "idea/my_gpt.py", ("import numpy as np\n", "import only_on_the_nodes\n"))
    line = TRAINER.read_text().splitlines().index("import numpy as np") + 1
    message = box.refuses("train_tiny", "--", *BRIEF, TRAINER=copy)
    assert f"{copy}, line {line}: ModuleNotFoundError" in message and "CHECK_TRAINER=0" in message
    in_an_image = box("train_tiny", "--", *BRIEF, TRAINER=copy, CONTAINER_IMAGE="mine", DRY_RUN=1)
    assert "--foreign" in in_an_image.stdout and "No module named 'only_on_the_nodes'" in in_an_image.stderr


@pytest.mark.slow
def test_an_unchecked_copy_has_the_recipes_and_is_verified_where_it_cannot_be_imported(box, release):
    (box.folder / "nodes").mkdir()
    (box.folder / "nodes/only_on_the_nodes.py").touch()
    needs_it = after("import numpy as np", "import only_on_the_nodes")
    for name, original, mg_every in (("new", TRAINER, 1), ("old", release / "train/train_gpt.py", None)):
        copy = write_copy(box.folder / name / "my_gpt.py", needs_it, original=original)
        settings = {"TRAINER": copy, "CHECK_TRAINER": 0, "TORCHRUN": 0, "PYTHONPATH": box.folder / "nodes"}
        box("train_slow", "--", *BRIEF, "--max-train-steps=6", RUN_NAME=name, **settings)
        assert "self-check: passed" in box("logs", name).stdout
        config = json.loads((box.runs / name / "config.json").read_text())["config"]
        assert (config["track"], config.get("mg_every")) == ("slow", mg_every)
    assert "cannot be imported here" in box("verify", "old").stdout
    (box.runs / "old/model.safetensors").unlink()
    box("verify", "old", ok=False)


@pytest.mark.slow
def test_a_copy_of_the_first_release_trains_the_recipe_that_it_had(box, data, release):
    import train_gpt as gpt

    copy = write_copy(box.folder / "idea/old.py", COSINE, original=release / "train/train_gpt.py")
    flags = [*BRIEF, "--max-train-steps=8"]
    summary = box("train_slow", "--", *flags, TRAINER=copy, RUN_NAME="old").stdout
    assert "before the meta-gradient step" in summary
    shutil.copytree(release / "train/recipes", copy.with_name("recipes"))
    train(data, box.folder / "by_hand", "--recipe=slow", *flags, program=copy)
    assert losses(box.runs / "old") == pytest.approx(losses(box.folder / "by_hand"), abs=1e-4)
    box("verify", "old")
    own, _, _ = gpt.load_model(box.runs / "old")
    assert type(own).__module__ != "train_gpt"

    record = json.loads((box.runs / "old/run.json").read_text())  # as if the data had been replaced while it waited
    (box.runs / "old/run.json").write_text(json.dumps(record | {"data_sha256": {"": "0" * 64}}))
    assert "other data than it was submitted with" in box("verify", "old", ok=False).stdout


@pytest.mark.slow
def test_chains_and_their_ensemble_run_on_a_copy(box):
    write_copy(box.folder / "idea/my_gpt.py", COSINE)
    flags = [*SMALL, "--device=cpu", "--num-epochs=2", "--mg-every=0", "--total-batch-size=4096"]
    box("train_unlimited", "--", *flags, TRAINER="idea/my_gpt.py", CHAINS=1, RUN_NAME="chains", SELF_CHECK=0)
    for folder in (box.runs / "chains/chain_0", box.runs / "chains"):
        assert metrics(folder)["status"] == "completed" and "torch.cos(" in (folder / "trainer.py").read_text()


@pytest.mark.slow
def test_a_missing_module_is_refused(box):
    (box.folder / "package").mkdir()
    (box.folder / "package/main.py").write_text("raise SystemExit('not to be imported')")
    for name in ("absent", "package.absent", "package", "package.main.more", "json.absent"):
        assert f"no module {name} to run" in box.refuses("train", TRAINER=f"-m {name}")
    for name in ("package.main", "json.tool", "unittest"):
        assert "no module" not in box("train", TRAINER=f"-m {name}", DRY_RUN=1).stderr


def test_slowruns_own_scripts_find_their_data(box):
    (script := box.folder / "slowrun/tiny/train.py").parent.mkdir(parents=True)
    script.write_text("import os; print('found', os.path.getsize('fineweb_data/fineweb_train.pt'))")
    size = (box.env["DATA_DIR"] / "fineweb_train.pt").stat().st_size
    assert f"found {size}" in box("train", TRAINER=script, TORCHRUN=0).stdout
