"""Run the main job and the GPU tests on one of this machine's GPUs, and write a report to paste.

    source activate_env.sh
    python bench/gpu_report.py
    python bench/gpu_report.py --text ~/texts --no-estimate     # on a node without internet

The times are for an H100 with nothing compiled yet. Only those of the job and of verify were measured.

    prepare    1 min    `submit.sh prepare_data`: a small piece of FineWeb, as GPT-2's tokens
    job        7 min    `submit.sh train_tiny`: every candidate kernel's trial, then ten steps at full size
    verify     8 s      `submit.sh verify`
    tests     20 min    `pytest -m gpu`
    estimate  10 min    `bench/rehearsal.py` with the kernels that the job kept; on the CPU, during the tests

report.md and report.json are written again after every stage, so the job's figures need not wait for the tests.
A stage that fails does not stop the others, and the exit code is then 1.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from threading import Lock

from measuring import ROOT  # it also puts the checkout on the import path
from report_figures import PASSED, Report, Stage, markdown, read_job, read_tests

from launch.config import gpus, sites
from launch.config.secrets import refuse_secrets
from launch.config.settings import SETTINGS, Settings, checked
from launch.environment import programs
from launch.errors import UserError
from launch.files import read_json, write_json, write_text

STAGES = ("prepare", "job", "verify", "tests", "estimate")
LEFT_OUT = "left out"
SUBMIT = ["bash", str(ROOT / "submit.sh")]
# The schedules scale with the run: seven of these steps come before layers are reused, and three after.
JOB_FLAGS = ["--max-train-steps=10", "--eval-tokens=100000", "--tune=again", "--wandb-project="]
REHEARSAL_KEYS = {"recipe", "flags", "ranks", "kernels", "micro_batch", "peak_gib", "estimated_tokens_per_second"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="a new folder, which takes about 7 GB (default: under CACHE_DIR)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", type=Path, help="GPT-2 tokens that are already prepared; they are only read")
    source.add_argument("--text", type=Path, help="a file or folder of text, in place of FineWeb")
    parser.add_argument("--train-tokens", default="6M", metavar="N", help="to prepare; `all` for a short text (6M)")
    estimate = parser.add_mutually_exclusive_group()
    estimate.add_argument("--estimate", type=Path, metavar="FILE", help="from `bench/rehearsal.py --ranks 1 --json`")
    estimate.add_argument("--no-estimate", action="store_true", help="the first rehearsal installs 6 GB of packages")
    parser.add_argument("--no-tests", action="store_true", help="leave the GPU tests out")
    parser.add_argument("flags", nargs="*", help="the trainer's, after --")
    return parser.parse_args()


def check_arguments(args: argparse.Namespace) -> None:
    refuse_secrets(args.flags)
    checked("TRAIN_TOKENS", args.train_tokens, "--train-tokens as ")
    for flag, path in {"--data": args.data, "--text": args.text, "--estimate": args.estimate}.items():
        if path and not path.exists():
            raise UserError(f"{flag} {path} does not exist")
    if args.data and read_json(args.data / "manifest.json").get("tokenizer", "gpt2") != "gpt2":
        raise UserError(f"--data {args.data} does not hold GPT-2's tokens: give other data, or its text with --text")
    if args.estimate and not read_json(args.estimate).keys() >= REHEARSAL_KEYS:
        raise UserError(f"--estimate {args.estimate} holds no estimate: make one with bench/rehearsal.py --json")
    if args.out and args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        raise UserError(f"--out {args.out} is taken: give a new or empty folder")


def find_gpu() -> gpus.Gpu:
    cards = gpus.on_this_machine()
    if not cards:
        raise UserError(
            "no GPU is visible here, by nvidia-smi and CUDA_VISIBLE_DEVICES: run this on a machine with one. "
            "On a cluster, `bash submit.sh shell` opens a shell there"
        )
    if not importlib.util.find_spec("torch"):
        raise UserError("this Python has no torch: run `source activate_env.sh` first")
    import torch

    if not torch.cuda.is_available():
        raise UserError(
            f"torch {torch.__version__} cannot use the {cards[0].name}: "
            "run `bash setup_env.sh` on this machine, for a build that suits its driver"
        )
    return cards[0]


class Reporter:
    """Runs the stages, and keeps the report on the disk up to date."""

    def __init__(self, args: argparse.Namespace, card: gpus.Gpu, settings: Settings) -> None:
        self.args = args
        self.card = card
        self.settings = settings
        default = settings.path("CACHE_DIR") / "gpu_reports" / time.strftime("%Y%m%d_%H%M%S")
        self.folder = (args.out or default).absolute()
        self.data = (args.data or self.folder / "data").absolute()
        self.stages = {name: Stage(name) for name in STAGES}
        self.report = Report(card.name, args.flags, list(self.stages.values()))
        self.kernel_flags: list[str] = []  # known once the job has run
        self.saving = Lock()  # two stages run at once

    def save(self) -> None:
        with self.saving:
            write_json(self.folder / "report.json", asdict(self.report))
            write_text(self.folder / "report.md", markdown(self.report))

    def run(self, name: str, command: list[str], **variables: str) -> None:
        stage = self.stages[name]
        stage.result = "unfinished"  # which stays, if this process is ended
        stage.log = str(self.folder / f"{name}.log")
        self.save()
        print(f"{name}: running; its log is {stage.log}", flush=True)
        start = time.monotonic()
        with open(stage.log, "w") as log:
            env = os.environ | variables
            code = subprocess.call(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        stage.seconds = time.monotonic() - start
        stage.result = f"FAILED with exit code {code}" if code else PASSED
        self.save()
        print(f"{name}: ended with exit code {code}", flush=True)

    def submit(self, name: str, words: list[str], **more: str) -> None:
        """An empty setting clears the config file's, so the user's own cannot change the job or where it writes."""
        settings = {setting: "" for setting in SETTINGS if setting not in ("SITE", "CACHE_DIR")}
        settings |= {
            "BACKEND": "local",
            "ENV_PATH": sys.prefix,
            "CACHE_DIR": self.settings["CACHE_DIR"],
            "DATA_DIR": str(self.data),
            "RUNS_DIR": str(self.folder / "runs"),
            "LOG_DIR": str(self.folder / "logs"),
        }
        self.run(name, [*SUBMIT, *words], **settings | more)

    def prepare(self) -> None:
        if self.args.data:
            self.stages["prepare"].result = LEFT_OUT
            return
        source = str(self.args.text.absolute()) if self.args.text else "fineweb"
        sizes = {"TRAIN_TOKENS": self.args.train_tokens, "VAL_TOKENS": "100000"}
        self.submit("prepare", ["prepare_data"], RUN_NAME="prepare", DATA_SOURCE=source, TOKENIZER="gpt2", **sizes)

    def train(self) -> None:
        self.submit("job", ["train_tiny", "--", *JOB_FLAGS, *self.args.flags], RUN_NAME="job", NUM_GPUS="1")
        run_folder = self.folder / "runs/job"
        self.report.job = read_job(run_folder)
        if self.report.job:
            self.kernel_flags = self.report.job.kernel_flags
            self.ask_for_memory_estimate()
        if run_folder.exists():
            self.submit("verify", ["verify", str(run_folder), "--require-cuda"])

    def ask_for_memory_estimate(self) -> None:
        request = {
            "variants": [["--recipe=tiny", *self.args.flags, *self.kernel_flags]],
            "gpu": {"capability": self.card.capability, "memory_gb": self.card.memory_gb},
            "data": str(self.data),
            "look": False,
        }
        try:
            (run,) = programs.ask(self.settings, ["train/train_gpt.py", "--describe"], request)["runs"]
            self.report.trainer_estimate = {key: run[key] for key in ("memory_bytes", "micro_batch")}
        except UserError as error:
            print(f"warning: the trainer gave no estimate of its memory: {error}", file=sys.stderr)

    def test(self) -> None:
        stage = self.stages["tests"]
        if self.args.no_tests:
            stage.result = LEFT_OUT
            return
        if not importlib.util.find_spec("pytest"):
            stage.result = "FAILED, as pytest is missing: run `EXTRAS=test bash setup_env.sh`"
            return
        # The other files may import packages that only a developer has installed.
        files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
        junit = self.folder / "tests.xml"
        self.run("tests", [sys.executable, "-m", "pytest", "-m", "gpu", f"--junitxml={junit}", *files])
        self.report.tests = read_tests(junit)
        if stage.result == PASSED and self.report.tests and not self.report.tests.passed:
            stage.result = "FAILED, as every test was skipped"
        self.save()

    def estimate(self) -> None:
        """As one rank: the job's one GPU held all of the optimizer's state, and took every group of rows."""
        if self.args.no_estimate or self.args.estimate:
            self.stages["estimate"].result = LEFT_OUT
            return
        path = self.folder / "estimate.json"
        command = [sys.executable, str(ROOT / "bench/rehearsal.py"), "--recipe=tiny", "--ranks=1", f"--json={path}"]
        if "--attention=fa4" in self.kernel_flags:  # it installs the other packages unasked
            command.append("--extra=fa4")
        command += ["--", *self.args.flags, *self.kernel_flags]
        self.run("estimate", command, CACHE_DIR=self.settings["CACHE_DIR"])
        self.report.rehearsal = read_json(path)  # a rehearsal that finds a fault still writes its figures
        self.save()

    def run_stages(self) -> bool:
        """Whether all that were asked for have passed."""
        if self.args.estimate:
            self.report.rehearsal = read_json(self.args.estimate)
        self.prepare()
        if self.stages["prepare"].result in (PASSED, LEFT_OUT):
            self.train()
        # Only now: the rehearsal needs the job's choice of kernels, and its compiler would disturb the job's times.
        with ThreadPoolExecutor() as pool:
            estimating = pool.submit(self.estimate)
            self.test()
            estimating.result()
        self.save()
        return all(stage.result in (PASSED, LEFT_OUT) for stage in self.report.stages)


def main() -> int:
    args = parse_arguments()
    check_arguments(args)
    card = find_gpu()
    settings, _ = sites.resolve()
    reporter = Reporter(args, card, settings.with_chosen(ENV_PATH=sys.prefix))
    reporter.save()
    print(f"the report is {reporter.folder / 'report.md'}, and grows with each stage", flush=True)
    passed = reporter.run_stages()
    print(f"\n{markdown(reporter.report)}\nwrote report.md and report.json in {reporter.folder}")
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
