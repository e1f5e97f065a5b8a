"""The shape of train/, and the one file that the bundler makes of it."""

import ast
import graphlib
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT, TRAINER, losses, needs_package, refusal, run, train
from support.trained import train_here
from support.trainers import after, engine_for, some_rows, write_copy

import train_gpt
from bundler.files import BundleError
from bundler.making import make_bundle, standing_of
from bundler.parts import trainer_within
from bundler.stamps import is_shipped
from harness.errors import UserError
from harness.helpers import helpers_of
from harness.loading import import_trainer
from harness.origins import is_unedited

HARNESS = sorted((ROOT / "train/harness").rglob("*.py"))
COSINE = ("F.silu(", "torch.cos(")


def imports_in(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


def test_the_trainer_and_the_harness_are_sealed():
    assert is_shipped(TRAINER.read_text()), (
        "train/ is edited, which is right for an experiment. To ship it, see CONTRIBUTING.md"
    )


def test_the_trainer_and_each_file_of_the_harness_can_be_read_whole():
    assert len(TRAINER.read_text().splitlines()) <= 1500
    assert [path.name for path in HARNESS if len(path.read_text().splitlines()) > 600] == []
    assert {name for name in imports_in(TRAINER) if name.startswith("harness")} == {"harness"}


def test_the_harness_imports_no_trainer_and_has_no_circles():
    graph = {}
    for path in HARNESS:
        names = imports_in(path)
        assert not {name.partition(".")[0] for name in names} & {"train_gpt", "addons", "programs", "launch"}, path
        graph[".".join(path.relative_to(ROOT / "train").with_suffix("").parts)] = names
    assert "harness.trainer" in graphlib.TopologicalSorter(graph).static_order()


def test_no_source_patches_a_module():
    for path in (ROOT / "train").rglob("*.py"):
        assert not re.search(r"\bmock\b|sys\.modules\[.train_gpt.\]", path.read_text()), path


def bundle_of(folder, *edits):
    path = folder / "alone/bundle.py"
    path.parent.mkdir()
    path.write_text(make_bundle(write_copy(folder / "my_gpt.py", *edits)))
    return path


def test_only_the_shipped_trainer_is_sealed_and_any_edit_breaks_the_seal(tmp_path):
    shipped = make_bundle(TRAINER)
    assert is_unedited(shipped.encode())
    assert is_unedited(make_bundle(write_copy(tmp_path / "same.py")).encode())
    assert not is_unedited(shipped.replace(*COSINE).encode())
    assert not is_unedited(bundle_of(tmp_path, COSINE).read_bytes())
    assert standing_of(tmp_path / "my_gpt.py")["is_edited"] and not standing_of(TRAINER)["is_edited"]


@pytest.mark.slow
def test_an_edit_is_not_shipped_code_until_it_is_sealed_whatever_is_cached(tmp_path):
    folder = shutil.copytree(ROOT / "train", tmp_path / "train", ignore=shutil.ignore_patterns("__pycache__"))

    def is_sealed():
        answer = subprocess.check_output([sys.executable, "-I", folder, "bundle"], input=b"{}")
        return is_unedited(json.loads(answer)["bundle"].encode())

    assert is_sealed()
    kept = folder / "bundler/__pycache__/train_gpt.train.bundle"
    kept.write_bytes(kept.read_bytes()[:-100])
    assert is_sealed()
    for name in ("addons/copy_pointer.py", "train_gpt.py"):
        with open(folder / name, "a") as file:
            file.write("EDITED = True\n")
        assert not is_sealed()
        run(sys.executable, folder, "stamp")  # as `merge` advises
        assert not is_sealed()
        run(sys.executable, folder, "seal")
        assert is_sealed()


AWKWARD = [
    # Names that the harness has too, a builtin's name, an alias, and an import within a function.
    ("def frobenius(", "LEDGER = 'mine'\nOptimizer = dist = None\nzip = zip\n\n\ndef frobenius("),
    ("    attend,\n", "    attend as attention,\n"),
    ("out = attend(", "out = attention("),
    after("        heads = cfg.n_head", "from harness import round_up as padded", "assert padded(3, 4) == 4"),
    after("        self.head_size = cfg.head_size", "self.remark = 'größe'  # ünïcode"),
]


def test_a_bundle_computes_what_its_trainer_does_whatever_names_that_takes(tmp_path):
    bundle = bundle_of(tmp_path, *AWKWARD)
    assert trainer_within(bundle.read_text()) == (tmp_path / "my_gpt.py").read_text()
    module = import_trainer(bundle)
    assert module.LEDGER == "mine"
    results = []
    for trainer in (module, train_gpt):
        engine = engine_for(module=trainer)
        results.append([engine.step(some_rows(), 16, trainer.Phase(step=step), step) for step in range(2)])
    torch.testing.assert_close(*results, atol=0, rtol=0)


SAVED = {
    "with a BOM": lambda text: text.encode("utf-8-sig"),
    "with CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "without a last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_copy_as_editors_save_it_gives_the_same_bundle(how, tmp_path):
    path = tmp_path / "my_gpt.py"
    path.write_bytes(SAVED[how](TRAINER.read_text()))
    assert make_bundle(path, name="my_gpt.py") == make_bundle(TRAINER, name="my_gpt.py")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TRAINER.read_text().encode("utf-16"), "save it as UTF-8"),
        (b"# caf\xe9\n" + TRAINER.read_bytes(), "save it as UTF-8"),
        (b"from harness import log\ndef f(:\n", "my.py, line 2: SyntaxError"),
        (b"import harness\n", "line 1: name what you use"),
        (b"from harness import *\n", "line 1: name what you use"),
        (b"from harness import logg\n", "imports logg from train/harness/__init__.py, which has no such name"),
        (b"from harness.nothing import x\n", "needs harness.nothing"),
        (b"", "imports nothing from the harness"),
        (b"\n" * (2**24 + 1), "is over 16 MiB"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_bundled_is_refused_by_its_cause(content, message, tmp_path):
    (tmp_path / "my.py").write_bytes(content)
    with pytest.raises(BundleError, match=message):
        make_bundle(tmp_path / "my.py")


def test_a_bundle_imports_three_packages_at_its_top(tmp_path):
    body = ast.parse(make_bundle(TRAINER)).body
    imported = {ast.unparse(node).split()[1] for node in body if isinstance(node, ast.Import | ast.ImportFrom)}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"torch", "numpy", "safetensors"}
    needs_package("ruff")
    (tmp_path / "bundle.py").write_text(make_bundle(TRAINER))
    undefined = ["-m", "ruff", "check", "--isolated", "--no-cache", "--select=F821", tmp_path / "bundle.py"]
    result = subprocess.run([sys.executable, *undefined], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_a_traceback_leads_to_the_line_in_the_users_copy(data, tmp_path):
    bundle = bundle_of(tmp_path, ("F.silu(gate)", "F.sillu(gate)"))
    lines = (tmp_path / "my_gpt.py").read_text().splitlines()
    number = next(number for number, line in enumerate(lines, start=1) if "sillu" in line)
    result = train(data, tmp_path / "run", "--no-self-check", program=bundle, cwd=bundle.parent, ok=False)
    assert f'File "my_gpt.py", line {number}, in forward' in result.stderr
    assert 'File "train/harness/model.py"' in result.stderr
    there = re.search(rf"Line {number} of my_gpt.py runs as line (\d+) of {bundle}", result.stderr)[1]
    assert "sillu" in bundle.read_text().splitlines()[int(there) - 1]


@pytest.mark.slow
def test_a_copy_that_cannot_be_bundled_gets_one_message_when_it_is_run_directly(data, tmp_path):
    copy = write_copy(tmp_path / "my.py", after("import torch.nn.functional as F", "import harness"))
    assert "name what you use" in refusal(train(data, tmp_path / "run", program=copy, ok=False))


@pytest.mark.slow
@pytest.mark.parametrize(
    "lines",
    [
        "class Mine(gpt.Trainer): ...\ngpt.start(Mine)",
        "class Mine(gpt.MLP): ...\ngpt.MLP = Mine\ngpt.start(gpt.Trainer)",
    ],
)
def test_a_script_that_changes_the_trainer_from_outside_does_not_pass_as_the_shipped_one(lines, data, tmp_path):
    script = tmp_path / "wrapper.py"
    script.write_text(f"import train_gpt as gpt\n{lines}\n")
    result = train(data, tmp_path / "run", program=script, ok=False, PYTHONPATH=ROOT / "train")
    assert "wrapper.py is built on another file's classes" in refusal(result)


def test_a_run_started_by_hand_does_not_pass_over_a_fix_in_its_folder(data, tmp_path):
    folder = train_here(data, tmp_path / "run", "--mg-every=0", stop_at=1)
    fixed = (folder / "trainer.py").read_text().replace(*COSINE)
    (folder / "trainer.py").write_text(fixed)
    with pytest.raises(UserError, match="trainer.py has been edited, but this command runs"):
        train_here(data, folder, "--mg-every=0")
    assert (folder / "trainer.py").read_text() == fixed and len(losses(folder)) == 1


def test_helpers_are_found_wherever_they_are_imported(tmp_path):
    files = {"mine.py": "import torch, lib.a", "lib/a.py": "from deep import x", "deep.py": "(", "unused.py": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    found = helpers_of(b"def f():\n    from mine import act", [str(tmp_path), *sys.path])
    assert found == {"mine": tmp_path / "mine.py", "lib.a": tmp_path / "lib/a.py", "deep": tmp_path / "deep.py"}


LOAD = """
import train_gpt
{first}
print(train_gpt.load_model("run")[0].blocks[0].mlp.version)
"""


@pytest.mark.slow
def test_a_run_is_loaded_with_its_own_version_of_a_helper(data, tmp_path):
    first = "        self.w1 = input_matrix(cfg, cfg.hidden, cfg.n_embd)"
    edit = after(first, "from mine import V", "self.version = V")
    (tmp_path / "run/project").mkdir(parents=True)
    (tmp_path / "run/project/mine.py").write_text("V = 'trained'")
    (tmp_path / "mine.py").write_text("V = 'edited since'")
    bundle = tmp_path / "run/trainer.py"
    bundle.write_text(make_bundle(write_copy(tmp_path / "my.py", edit), place="project/my.py"))
    train(data, tmp_path / "run", "--max-train-steps=1", "--no-self-check", program=bundle)

    options = {"cwd": tmp_path, "PYTHONPATH": ROOT / "train"}
    assert run(sys.executable, "-c", LOAD.format(first=""), **options).stdout == "trained\n"
    result = run(sys.executable, "-c", LOAD.format(first="import mine"), ok=False, **options)
    assert "which differs, is imported already" in result.stderr
