import contextlib
import gc
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import (
    PROGRAMS,
    RELEASE,
    ROOT,
    SECOND_RELEASE,
    USERS_PROGRAMS,
    Box,
    documents,
    prepare,
    reference_folder,
    warm_starts,
)

from launch.config.settings import ALIASES, SETTINGS

settings.register_profile(
    "quick", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# A worker takes a whole file. These go first, or the others would stand idle at the end.
LONGEST = [
    "test_rehearsal",
    "test_slurm_survival",
    "test_docs",
    "test_ssh",
    "test_slurm_accounting",
    "test_slurm_pipelines",
    "test_install",
    "test_slurm",
    "test_ray",
    "test_kubernetes",
    "test_slurm_sites",
    "test_restarts",
    "test_export",
    "test_kernels",
    "test_self_check",
    "test_eval",
    "test_resume",
    "test_copies",
    "test_older_runs",
    "test_model_jobs",
    "test_export_slowrun",
    "test_trials",
    "test_training",
]


def is_worker(config):
    return hasattr(config, "workerinput")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests")
    parser.addoption("--cold", action="store_true", help="import torch anew in every process: see support/warm_starts")
    parser.addoption("--passed", type=Path, metavar="FILE", help="leave out the tests named there; add those that pass")


def pytest_configure(config):
    """Cut the tests off from the user's home, settings, cluster and accounts."""
    home = config.test_home = tempfile.mkdtemp(prefix="slowrun-home-")
    foreign = r"SLURM|SBATCH_|WANDB_|AWS_|XDG_|KUBE|RAY_|HF_(TOKEN|HOME)|SLOWRUN_(?!TEST_)|NETRC|MODULE|LMOD|BASH_FUNC"
    for name in [name for name in os.environ if name in SETTINGS or name in ALIASES or re.match(foreign, name)]:
        del os.environ[name]
    cache = os.environ.setdefault("SLOWRUN_TEST_CACHE", f"{home}/cache")
    Path(home, "slurm.conf").write_text(
        "ClusterName=none\nSlurmctldHost=localhost(127.0.0.1)\nSlurmctldPort=1\nMessageTimeout=1\n"
    )
    os.environ.update(HOME=home, SLURM_CONF=f"{home}/slurm.conf", KUBECONFIG=f"{home}/none", OMP_NUM_THREADS="1")
    os.environ.update(
        TIKTOKEN_CACHE_DIR=f"{cache}/tiktoken", AWS_EC2_METADATA_DISABLED="true", WANDB_ERROR_REPORTING="false"
    )
    os.environ.update(WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:1")  # not a cloud's own address
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of thousands of commands compiles the launcher again
    os.environ.update(WANDB_MODE="disabled")  # asking wandb whether anyone is logged in takes each run a second
    os.environ.update(GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0", HF_HUB_DISABLE_TELEMETRY="1")

    USERS_PROGRAMS.mkdir(exist_ok=True)
    for name in ("plain.py", "own_trainer.py", "unlucky.py"):
        shutil.copy(PROGRAMS / name, USERS_PROGRAMS)

    if not is_worker(config):  # a worker inherits the server
        os.environ.pop(warm_starts.VARIABLE, None)
    if not is_worker(config) and not config.getoption("--cold"):
        servers = contextlib.ExitStack()
        servers.enter_context(warm_starts.serving())
        config.add_cleanup(servers.close)


def pytest_unconfigure(config):
    for folder in (config.test_home, USERS_PROGRAMS):
        shutil.rmtree(folder, ignore_errors=True)


def pytest_collection_modifyitems(config, items):
    import torch

    if (record := config.getoption("--passed")) and record.exists():
        passed = set(record.read_text().splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]

    items.sort(key=lambda item: LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST))
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: run `bash tests/run.sh --slow`"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(
                pytest.mark.skip(reason="needs a CUDA GPU: where there is one, run `bash tests/run.sh -m gpu`")
            )


def pytest_collection_finish():
    """Bundling and compiling make millions of objects, and each full collection would walk all of torch's too."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_terminal_summary(terminalreporter, config):
    """One line for each reason to skip, rather than one for each test."""
    if (record := config.getoption("--passed")) and not is_worker(config):
        with open(record, "a") as file:
            file.writelines(f"{report.nodeid}\n" for report in terminalreporter.stats.get("passed", []))

    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section(f"{len(skipped)} tests were skipped: how many, and why")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:5}  {reason}")


@pytest.fixture(scope="session")
def reference():
    return reference_folder("reference")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The release that wrote version 1 of every format: its `git archive`, less tests, docs and bench.

    It is kept as a file because shallow clones and downloads have no history.
    """
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-xf", ROOT / f"tests/formats/releases/{RELEASE}.tar.xz", "-C", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    """Likewise the release that wrote version 2."""
    folder = tmp_path_factory.mktemp("second_release")
    subprocess.run(["tar", "-xf", ROOT / f"tests/formats/releases/{SECOND_RELEASE}.tar.xz", "-C", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def saved(tmp_path_factory, release, second_release):
    from support.saved_models import saved_by_name

    return saved_by_name(tmp_path_factory.mktemp("saved"), release, second_release)


@pytest.fixture(scope="session")
def gpt2():
    subprocess.run([sys.executable, "-m", "data_prep", "--fetch-tokenizer"], cwd=ROOT, check=True)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.jsonl"
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents()))
    return path


@pytest.fixture(scope="session")
def data(text, tmp_path_factory):
    """40,000 training tokens as bytes: 1,212 rows of 33."""
    return prepare(text, tmp_path_factory.mktemp("data") / "bytes", "--train-tokens=40000", "--val-tokens=4000")


@pytest.fixture
def box(tmp_path, data):
    return Box(tmp_path, DATA_DIR=data)


@pytest.fixture(scope="session")
def real(tmp_path_factory, data):
    """A folder that the trainer wrote, from which written_runs.py makes others."""
    from support.trained import train_here

    return train_here(data, tmp_path_factory.mktemp("real") / "run", "--mg-groups=2")


@pytest.fixture
def command(box, monkeypatch, capsys):
    """As `box`, but in this process, which has scipy and matplotlib at hand."""
    from launch import cli

    for name, value in box.env.items():
        monkeypatch.setenv(name, str(value))

    def call(*words, code=0):
        capsys.readouterr()
        assert cli.dispatch(list(map(str, words))) == code
        text = capsys.readouterr().out
        return json.loads(text, parse_constant=pytest.fail) if "--json" in words else text

    return call


@pytest.fixture
def unchecked(monkeypatch):
    """The trainers of written runs cannot be imported, so the script is written without that check."""
    from export import slowrun as export_slowrun
    from launch.environment import programs

    def ask(settings, arguments, request):
        return {"script": export_slowrun.write_script(request, request["config"])}

    monkeypatch.setattr(programs, "ask", ask)


@pytest.fixture
def rendered(monkeypatch, capsys, tmp_path_factory):
    """A function from a job and its settings to its files."""
    from support.rendering import renderer

    return renderer(monkeypatch, capsys, tmp_path_factory)


@pytest.fixture(scope="module")
def cluster(request):
    """A real Slurm: the system's, unless `only_on` names a version."""
    from support.services.slurm import Slurm

    with Slurm(version=getattr(request, "param", "system")) as slurm:
        yield slurm
