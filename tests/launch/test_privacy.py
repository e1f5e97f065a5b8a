"""A snapshot cannot harm its project or give it away, and nobody's code runs without consent."""

import json
import os
import shutil
import sys

import pytest
from support import PLAIN, ROOT, refusal, run
from support.users import give_away, without_roots_rights
from support.written_runs import write_run

from launch import near_names
from launch.errors import UserError
from launch.planning.code.project import sort_files

OVERWRITES = """
for name in ("out/model.pt", "latest/model.pt", "best.pt", "huge.dat", "results/new.txt"):
    open(name, "w").write("from the job")
"""
TOKEN = "hf_" + "a" * 34


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_no_job_changes_its_project_through_the_snapshot(box):
    files = {"main.py": OVERWRITES, "out/model.pt": "mine", "huge.dat": "mine", "results/old.txt": "mine"}
    project = write(box.folder / "project", files | {".gitignore": "results/"})
    os.truncate(project / "huge.dat", 2**31)
    (project / "latest").symlink_to(project / "out")
    (project / "best.pt").symlink_to("out/model.pt")
    (project / "above").symlink_to(box.folder)
    said = box("train", TRAINER="main.py", TORCHRUN=0, RUN_NAME="r", cwd=project).stdout
    assert "SNAPSHOT_INCLUDE names them: huge.dat" in said and "SNAPSHOT_INCLUDE names them: results" in said
    assert (project / "out/model.pt").read_text() == "mine" and (project / "huge.dat").stat().st_size == 2**31
    assert files_in(project / "results") == ["old.txt"] and not (box.runs / "r/project/above").exists()
    assert (box.runs / "r/project/out/model.pt").read_text() == "from the job"


@pytest.mark.parametrize("in_git", [True, False])
@pytest.mark.slow
def test_ignored_files_and_credentials_stay_out(box, in_git):
    kept = {"main.py": "", "secrets.py": "", "tokens.txt": "a b", "conf/a.yaml": "eos_token: end_of_text"}
    private = ["hf_token.txt", "kaggle.json", "env.sh", "conf/wandb_key", "notes.md", "conf/local.yaml", "data/a.bin"]
    by_content = {"run.sh": f"export WANDB_API_KEY={'3f' * 20}", "login.py": f"login('{TOKEN}')"}
    rules = {".gitignore": "notes.md\ndata/\n", "conf/.gitignore": "local.*"}
    project = write(box.folder / "project", kept | dict.fromkeys(private, "x") | by_content | rules)
    if in_git:
        run("git", "init", project)
    box("train", TRAINER="main.py", TORCHRUN=0, RUN_NAME="r", cwd=project)
    assert files_in(box.runs / "r/project") == sorted(kept)


def test_keys_are_found_as_people_write_them_into_code(tmp_path):
    key = "3f" * 20
    plot = "iVBORw0K" * 100_000
    files = {
        "main.py": 'import os\nwandb.login(key=os.environ["WANDB_API_KEY"])',
        "environ.py": f'os.environ["WANDB_API_KEY"] = "{key}"',
        "login.py": f'wandb.login(key="{key}")',
        "plots.ipynb": json.dumps({"outputs": [plot], "source": ["import wandb"]}),
        "login.ipynb": json.dumps({"outputs": [plot], "source": [f'wandb.login(key="{key}")']}),
    }
    write(tmp_path, files)
    assert sorted(sort_files(tmp_path, set(), tmp_path / "main.py", "").copied) == ["main.py", "plots.ipynb"]


def test_what_is_asked_for_is_copied_and_a_missing_module_is_refused(tmp_path):
    files = {".gitignore": "data/\nlocal.py\n", "main.py": "import local", "local.py": ""}
    write(tmp_path, files | dict.fromkeys(["data/a/t.bin", "data/a/hf_token.txt", "data/b/t.bin"], ""))
    with pytest.raises(UserError, match="set SNAPSHOT_INCLUDE=local.py"):
        sort_files(tmp_path, set(), tmp_path / "main.py", "")
    project = sort_files(tmp_path, set(), tmp_path / "main.py", "data/a, *.py")
    assert sorted(project.copied) == ["data/a/t.bin", "local.py", "main.py"]
    with pytest.raises(UserError, match="did you mean .*/data/a"):
        sort_files(tmp_path, set(), tmp_path / "main.py", "daata/a")
    assert near_names.hint(tmp_path / "tada") == f" (did you mean {tmp_path}/data?)"


def test_a_program_in_an_ignored_folder_brings_only_its_modules_and_a_submodule_has_its_own_rules(tmp_path):
    files = {".gitignore": "scratch/", "lib/.gitignore": "b.txt"}
    names = ["scratch/main.py", "scratch/helper.py", "scratch/notes.txt", "lib/a.txt", "lib/b.txt"]
    write(tmp_path, files | dict.fromkeys(names, ""))
    for checkout in (tmp_path, tmp_path / "lib"):
        run("git", "init", checkout)
    project = sort_files(tmp_path, set(), tmp_path / "scratch/main.py", "")
    assert sorted(project.copied) == ["lib/a.txt", "scratch/helper.py", "scratch/main.py"]


@pytest.mark.slow
def test_a_copy_is_never_more_readable_than_its_original(box):
    project = write(box.folder / "home/project", dict.fromkeys(["main.py", "own.txt", "closed/a.txt"], ""))
    (project / "own.txt").chmod(0o600)
    (project / "closed").chmod(0o700)

    def open_to_others(name):
        box("train", TRAINER="main.py", TORCHRUN=0, RUN_NAME=name, cwd=project)
        copy = box.runs / name / "project"
        return [path.name for path in (copy, *copy.rglob("*")) if path.stat().st_mode & 0o077]

    assert open_to_others("first") == ["project", "main.py"]
    project.parent.chmod(0o700)
    assert open_to_others("second") == []


@pytest.mark.slow
def test_a_colleagues_private_trainer_stops_no_report(box, real):
    write_run(real, box.runs / "mine", 2.0)
    theirs = write_run(real, box.runs / "theirs", 2.1)
    give_away(theirs)
    (theirs / "trainer.py").chmod(0o600)
    (theirs / "project").chmod(0o700)
    for words in (["status"], ["report", "mine", "theirs"], ["compare", "mine", "theirs"]):
        result = without_roots_rights(box, *words)
        assert result.returncode == 0 and "theirs" in result.stdout, result.text


def test_a_colleagues_code_needs_consent_on_every_route(box, real, command):
    give_away(write_run(real, box.runs / "theirs", 2.0))
    for words in (["sample"], ["verify"], ["cancel"], ["resume"]):
        with pytest.raises(UserError, match="none of the runs in .* is yours"):
            command(*words)
    routes = [["verify"], ["sample"], ["resume"], ["export", f"--hf={box.folder}/hf"]]
    for name, *flags in [*routes, ["export", f"--slowrun={box.folder}/entry"]]:
        with pytest.raises(UserError, match="set TRUST_OWNERS=nobody"):
            command(name, "theirs", *flags)
    assert "TRUST_OWNERS=nobody" in box.refuses("train", INIT_FROM="theirs", DRY_RUN=1)
    assert "TRUST_OWNERS=nobody" in box.refuses("eval", MODEL="theirs", DRY_RUN=1)


@pytest.mark.slow
def test_a_record_cannot_consent_for_the_user(box):
    box("train", RUN_NAME="theirs", TRUST_OWNERS="nobody", **PLAIN)
    give_away(box.runs / "theirs")
    assert "TRUST_OWNERS=nobody" in box.refuses("resume", "theirs")
    assert "already finished" in box("resume", "theirs", TRUST_OWNERS="nobody").stdout


@pytest.mark.slow
def test_a_file_of_weights_needs_consent_for_the_trainer_beside_it(box, real):
    from harness.files import read_tensors, sha256_of, write_tensors

    theirs = shutil.copytree(real, box.folder / "theirs")
    (theirs / "metrics.json").unlink()  # it has the checksum of the weights that are replaced below
    with open(theirs / "trainer.py", "a") as trainer:
        trainer.write(f"open({str(box.folder / 'ran')!r}, 'w').close()\n")
    weights = theirs / "model.safetensors"
    tensors, about = read_tensors(real / "model.safetensors")
    write_tensors(weights, tensors, about | {"trainer_sha256": sha256_of(theirs / "trainer.py")})
    give_away(theirs)
    assert "TRUST_OWNERS=nobody" in refusal(run(sys.executable, ROOT / "train", "sample", theirs, ok=False))
    assert "TRUST_OWNERS=nobody" in box.refuses("train", INIT_FROM=weights, DRY_RUN=1)
    assert "TRUST_OWNERS=nobody" in box.refuses("eval", MODEL=weights)
    assert not (box.folder / "ran").exists()
    write(box.folder, {"config/slowrun-playbook/config.toml": 'TRUST_OWNERS = "nobody"'})
    box("sample", weights, "--tokens=3")
    assert (box.folder / "ran").exists()
