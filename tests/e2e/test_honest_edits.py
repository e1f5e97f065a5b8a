"""An edit's settings are recorded, and its rows are those that the run says."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import BRIEF, ROOT, metrics
from support.evaluated import evaluate_here
from support.fine_tuned import fine_tune_here
from support.preparing import prose
from support.trained import train_here
from support.trainers import after, config, edited, write_copy

import train_gpt as gpt
from harness.batches import Loader
from harness.code_scan import WRITING, names_in
from harness.data import Data
from harness.errors import UserError
from harness.flags import parse_config
from harness.self_check.variables import is_a_switch, problem_with_variables, variables_named_by
from harness.variables import is_stray
from launch.analysis.configs import data_of
from launch.files import read_json
from programs.finetune_config import FineTuneConfig

QUICK = ["--max-train-steps=4", "--mg-every=0"]
UNKNOWN = ["--vocab-size=128"]
BOS = 127


def one_file(folder, seed=1):
    """Characters of no known tokenizer, with no validation file. A document starts in the middle of its last tenth."""
    tokens = np.frombuffer(" ".join(prose(100, seed=seed)).encode(), np.uint8).astype(np.uint16)
    tokens[[0, -len(tokens) // 16]] = BOS
    folder.mkdir()
    np.save(folder / "train.npy", tokens)
    return folder


@pytest.mark.parametrize(
    ("code", "variable", "value", "is_refused"),
    [
        ("os.environ.get('LOCAL_WINDOW')", "LOCAL_WINDOW", "2", True),
        ("os.environ.get('LOCAL_RANK')", "LOCAL_RANK", "2", False),
        ("os.getenv('MASK_TOKEN')", "MASK_TOKEN", "3", True),
        ("os.getenv('BOT_TOKEN')", "BOT_TOKEN", "a" * 30, False),
        ("def env(name): return os.environ[name]\nenv('ROPE_BASE')", "ROPE_BASE", "2", True),
        ("os.getenv(f'IDEA_{name}')", "IDEA_WIDTH", "2", True),
        ("for name in ['ROPE_BASE']: os.getenv(name)", "ROPE_BASE", "2", True),
        ("os.getenv(name)\nprint('ROPE_BASE')", "ROPE_BASE", "2", False),
    ],
)
def test_a_variable_that_may_switch_an_edit_is_found(code, variable, value, is_refused, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert any(map(is_a_switch, variables_named_by(names_in(code.encode())))) == is_refused


@pytest.mark.parametrize("gate", ["os.getenv('SLOWRUN_GATE')", "[os.getenv('SLOWRUN_' + name) for name in ['GATE']]"])
def test_a_variable_with_our_prefix_must_set_a_field(gate, tmp_path, monkeypatch):
    fields = '    head: str = opt("linear", "")\n    act: str = opt("relu", "")\n'
    reading = after("import numpy as np", f"MINE = os.getenv('SLOWRUN_ACT'), {gate}")
    module = edited(tmp_path / "my.py", ("    # The model\n", fields), reading)
    monkeypatch.setenv("SLOWRUN_HEAD", "node17")
    monkeypatch.setenv("SLOWRUN_ACT", "gelu")
    cfg = config(module=module)
    assert (cfg.head, cfg.act, problem_with_variables(module.Trainer)) == ("linear", "gelu", "")
    monkeypatch.setenv("SLOWRUN_GATE", "1")
    assert "reads the environment variable SLOWRUN_GATE" in problem_with_variables(module.Trainer)


def test_a_mistyped_variable_is_refused(box, data):
    refusal = box.refuses("train_tiny", "--", *BRIEF, DATA_DIR=data, SLOWRUN_NUM_EPOCH="2")
    assert "SLOWRUN_NUM_EPOCH sets nothing: did you mean SLOWRUN_NUM_EPOCHS?" in refusal


def test_each_of_our_own_variables_is_known_as_one():
    files = [path for folder in ("launch", "slurm", "data_prep", "train") for path in (ROOT / folder).rglob("*")]
    texts = [path.read_text() for path in files if path.suffix in (".py", ".sh", ".j2")]
    used = set(re.findall(r"SLOWRUN_[A-Z_0-9]*[A-Z0-9]\b", " ".join(texts)))
    assert [name for name in used if is_stray(name, FineTuneConfig)] == []


@pytest.mark.parametrize(
    ("code", "writes"),
    [
        ('table["a"], {"w": 1}', False),
        ('open(path, "rb")', False),
        ('open(path, "a")', True),
        ('p.open(mode="w+")', True),
    ],
)
def test_only_the_mode_of_a_file_says_that_it_is_written(code, writes):
    assert any(re.fullmatch(WRITING, name) for name in names_in(code.encode())) == writes


@pytest.mark.slow
def test_a_file_of_settings_counts_however_it_is_named(box, command, data):
    mine = box.folder / "mine"
    mine.mkdir()
    beside = mine / "beside.json"
    outside = box.folder / "outside.json"
    reading = (
        f'import json\nHERE = os.path.dirname(__file__)\nopen(f"{{HERE}}/beside.json"), json.load(open("{outside}"))\n'
    )
    trainer = write_copy(mine / "my.py", ("\n@dataclass\nclass Config", f"\n{reading}@dataclass\nclass Config"))
    for name, contents in {"first": "11", "second": "21", "third": "22"}.items():
        beside.write_text(contents[0])
        outside.write_text(contents[1])
        box("train_tiny", "--", *BRIEF, *QUICK, TRAINER=trainer, DATA_DIR=data, RUN_NAME=name, SELF_CHECK=0)
    arms = command("compare", "second", "first", "third", "--json")["arms"]
    assert [list(arm["changes"]) for arm in arms] == [["code"], [str(outside)]]
    assert f"{outside} has changed since this run read it" in box.refuses("sample", "second")
    assert all(run["flops_estimated"] for run in command("report", "third", "--json")["runs"])


@pytest.mark.slow
def test_where_the_validation_tokens_were_cut_off_is_recorded(tmp_path):
    data = one_file(tmp_path / "data")
    plain = train_here(data, tmp_path / "plain", *QUICK, *UNKNOWN, "--eval-tokens=100000")
    source = train_here(data, tmp_path / "source", *QUICK, *UNKNOWN, "--eval-tokens=100000", f"--bos-id={BOS}")
    assert len({data_of(read_json(run / "config.json"))["validation"] for run in (plain, source)}) == 2

    fine_tune_here(source, data, tmp_path / "again", *QUICK)  # it takes the BOS, and so cuts where its source did
    middle = fine_tune_here(source, one_file(tmp_path / "other", seed=2), tmp_path / "middle", *QUICK)
    shutil.rmtree(source)
    with pytest.raises(UserError, match="source, which this run starts from, was trained on"):
        fine_tune_here(middle, data, tmp_path / "back", *QUICK, "--bos-id=-1")


def test_an_edit_may_ask_the_loader_for_rows_while_it_prefetches(data):
    cfg = parse_config([*BRIEF, f"--input-bin={data}"], gpt.Config)[0]
    loader = Loader(cfg, Data(cfg))
    asked = [range(epoch * loader.per_epoch, epoch * loader.per_epoch + 64) for epoch in range(8)] * 4
    expected = torch.stack([loader.rows(positions) for positions in asked])
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.stack(list(pool.map(loader.rows, asked))), expected)


def sampling_from(tokens):
    lines = [
        "def my_batch(self, step):",
        f"    tokens = {tokens}",
        "    starts = np.random.default_rng(step).integers(0, tokens.length - 33, self.cfg.batch_rows)",
        "    return torch.tensor(np.stack([tokens.read(at, at + 33) for at in starts]).astype(int))",
    ]
    return after("    engine_class = Engine", *lines)


@pytest.mark.slow
def test_a_sampler_of_its_own_must_stop_before_the_held_out_end(tmp_path):
    data = one_file(tmp_path / "data")
    flags = [*UNKNOWN, "--max-train-steps=40", "--eval-every=40", "--mg-every=0"]
    sound = edited(tmp_path / "sound.py", sampling_from("self.data.train"))
    assert metrics(train_here(data, tmp_path / "sound", *flags, module=sound))["status"] == "completed"
    whole = edited(tmp_path / "whole.py", sampling_from("self.data.train.shards[0]"))
    with pytest.raises(UserError, match=r"it has trained on \d+% of the validation tokens"):
        train_here(data, tmp_path / "whole", *flags, module=whole)


@pytest.mark.slow
def test_an_edit_cannot_keep_a_part_of_the_validation_tokens_back(data, tmp_path):
    halving = [
        "def __init__(self, cfg, world):",
        "    super().__init__(cfg, world)",
        "    self.data.val = self.data.val.part(0, self.data.val.length // 2)",
    ]
    module = edited(tmp_path / "my.py", after("    engine_class = Engine", *halving))
    with pytest.raises(UserError, match="not the rows that the run's flags choose"):
        train_here(data, tmp_path / "run", *QUICK, module=module)


@pytest.mark.slow
@pytest.mark.parametrize(("cutting", "length"), [("[:, :9]", 8), (".unfold(1, 9, 8).flatten(0, 1)", 32)])
def test_shortened_rows_count_by_the_tokens_that_are_left(cutting, length, data, tmp_path):
    module = edited(tmp_path / "my.py", ("step(next(batches), total", f"step(next(batches){cutting}, total"))
    run = train_here(data, tmp_path / "run", *QUICK, "--no-self-check", module=module)
    assert metrics(run)["tokens_seen"] == 4 * 16 * length


@pytest.mark.slow
def test_a_file_that_a_flag_names_is_recorded_and_eval_notices_any_other(box, data):
    named = box.folder / "named.csv"
    hidden = box.folder / "hidden"  # a name that says nothing
    for path in (named, hidden):
        path.write_text("1")
    (box.folder / "mine").mkdir()
    trainer = write_copy(
        box.folder / "mine/my.py",
        ("    # The model\n", '    table: str = opt("", "a file")\n'),
        ("F.silu(gate) * up", "F.silu(gate) * up * SCALE"),
        ("\n@dataclass\nclass Config", f'\nSCALE = float(np.loadtxt("{hidden}"))\n@dataclass\nclass Config'),
    )
    box("train_tiny", "--", *BRIEF, "--mg-every=0", f"--table={named}", TRAINER=trainer, DATA_DIR=data, RUN_NAME="run")
    assert list(metrics(box.runs / "run")["outside_helpers"]) == [str(named)]
    hidden.write_text("-30")
    with pytest.raises(UserError, match="not the model that was trained"):
        evaluate_here(box.runs / "run", box.folder / "eval", f"--input-bin={data}")

    hidden.write_text("1")
    own = metrics(box.runs / "run")
    as_an_ensemble = own | {"val_loss": own["val_loss"] - 0.1, "best_member_val_loss": own["val_loss"]}
    (box.runs / "run/metrics.json").write_text(json.dumps(as_an_ensemble))
    scored = evaluate_here(box.runs / "run", box.folder / "eval", f"--input-bin={data}")
    assert scored["val_loss"] == pytest.approx(own["val_loss"])


@pytest.mark.slow
def test_weights_that_were_put_into_a_runs_folder_do_not_take_its_record(data, tmp_path):
    run = train_here(data, tmp_path / "run", *QUICK)
    visitor = shutil.copy(run / "model.safetensors", run / "other.safetensors")
    with pytest.raises(UserError, match="nothing says what"):
        fine_tune_here(visitor, data, tmp_path / "tuned", *QUICK)
    assert evaluate_here(visitor, tmp_path / "eval", f"--input-bin={data}")["data"]["training_text"] == "unknown"
    trained = Data(parse_config([f"--input-bin={data}"], gpt.Config)[0]).train.read(0, 10000)
    (tmp_path / "seen.txt").write_text(bytes(trained[trained < 256].tolist()).decode(errors="ignore"))
    with pytest.raises(UserError, match="run was trained on"):
        evaluate_here(visitor, tmp_path / "seen", f"--text={tmp_path}/seen.txt")


@pytest.mark.slow
def test_an_edit_cannot_change_the_bytes_of_the_tokens(data, tmp_path):
    module = edited(tmp_path / "my.py", after("        super().set_up()", "self.token_bytes[-1] = 1"))
    with pytest.raises(UserError, match="self.token_bytes has been changed"):
        train_here(data, tmp_path / "run", *QUICK, module=module)
