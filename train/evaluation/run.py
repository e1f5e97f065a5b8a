"""Score a model on any number of ranks, and write eval.json. request.py has the flags.

    python train eval --model runs/NAME --input-bin DATA --run-dir runs/NAME-eval

Like training, it stops when asked. Started again, it keeps the loss, the tasks and the chat answers that it has.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from evaluation import chat_scoring, core_tasks, execution, scoring
from evaluation.chat_scoring import Answer, ChatScorer
from evaluation.chat_tasks import ChatTask, CodeQuestion, chat_core
from evaluation.core_tasks import Item, Task
from evaluation.loss import (
    Mixture,
    Rows,
    is_the_same_model,
    loses_text,
    take_member,
    text_rows,
    text_share,
    total_loss,
    validation_share,
)
from evaluation.request import (
    LossData,
    Subject,
    check_unseen,
    choose_benchmarks,
    choose_loss_data,
    choose_own_questions,
    choose_tasks,
    parse,
    refuse_trained_questions,
)
from harness.checkpoints import lock
from harness.cpu_products import fast_products
from harness.errors import DiskFull, UserError, WrongLoss, leave, writing_in
from harness.files import atomic, read_json, sha256_of, write_json
from harness.kernel_choice import choose_precision
from harness.launching import launch
from harness.origins import cache_folder
from harness.ranks import World, capability_of, device_name
from harness.repeated_flags import refuse_repeated_flags
from harness.self_check.full_size import problem_of_model
from harness.self_check.verdicts import SELF_CHECK_FILE
from harness.sizes import ceil_div
from inference.conversation import ChatFormat
from inference.older_models import take_rows_of_older_trainer
from inference.saved_model import SavedModel, in_precision
from train_gpt import GPT, Config

VERSION = 1  # of eval.json
ROUND = 512  # items that a rank scores between two looks for a request to stop
CPU_BATCH_TOKENS = 2048  # more would leave its cache
MOST_FROM_OWN_LOSS = 0.02  # other hardware and kernels move it by less
SECONDS_BETWEEN_REPORTS = 5
HARDWARE_FLAGS = ("device", "device_batch_size", "run_dir", "unseen")  # they may change between starts
FREE_SOME_SPACE = "free some space there, then resume the evaluation"
PACKING_IN_WORDS = {"best_fit": ", packed by best fit", "conversations": ", counting only the assistant's"}
CROPPED_IN_CORE = "cropped to the longest prompt that the model takes"
CROPPED_IN_CHAT = "cropped, as the question or the reply did not fit the model's context"


class Stopped(Exception):
    """All ranks have agreed to stop."""


def is_a_checked_edit(saved: SavedModel) -> bool:
    verdicts = read_json(saved.folder / SELF_CHECK_FILE).get("trainers", {})
    return verdicts.get(saved.about.get("trainer_sha256"), {}).get("outcome") == "passed"


def needs_check(saved: SavedModel, precision: str) -> bool:
    """An edit's job looks for a dependence on later tokens only in its last weights, and in its own precision."""
    was_checked = saved.is_final and precision in ("fp32", saved.about["precision"])
    return is_a_checked_edit(saved) and not was_checked


def refuse_another_loss(saved: SavedModel, precision: str, loss: float, mixture: Mixture | None) -> None:
    """An edit's job has seen its final weights repeat their loss. `loss` is on the same rows."""
    if not (is_a_checked_edit(saved) and saved.is_final and precision == saved.about["precision"]):
        return
    metrics = saved.metrics()
    reported = metrics.get("best_member_val_loss") or metrics.get("val_loss", loss)  # an ensemble hands on that member
    cause = "this is not the model that was trained. Put back whatever its trainer reads from outside the run"
    if mixture:
        reported = metrics.get("scores", {}).get(mixture.name, loss)
        cause = f"its edit makes the {mixture.name} of other members or weights than `eval` knows: score a single model"
    if metrics.get("status") == "completed" and abs(loss - reported) > MOST_FROM_OWN_LOSS:
        raise UserError(
            f"{saved.folder.name} now scores {loss:.4f} on its own validation rows, where it scored {reported:.4f}, so "
            f"{cause}"
        )


class Evaluation:
    def __init__(self, args: argparse.Namespace, world: World) -> None:
        self.args = args
        self.world = world
        self.folder = Path(args.run_dir) if args.run_dir else None
        self.subject = Subject(args)
        self.loss_data = choose_loss_data(args, self.subject)
        if self.loss_data:  # one rank reads the training tokens
            verdict = check_unseen(args, self.subject, self.loss_data) if world.rank == 0 else None
            self.loss_data.about["training_text"] = world.tell(verdict)
        self.tasks: dict[Task, list[Item]] = {}
        if args.tasks is not None:
            bundle = core_tasks.find_bundle(args.bundle, cache_folder())
            assert bundle
            self.tasks = choose_tasks(args, bundle)

        own_questions = choose_own_questions(args)
        if world.rank == 0:
            refuse_trained_questions(args, self.subject, own_questions)
        self.chat_tasks = [*choose_benchmarks(args, cache_folder()), *own_questions]

        self.result: dict[str, Any] = {"val_loss": None, "bits_per_byte": None, "tasks": {}, "chat_tasks": {}}
        self.answers: list[Answer] = []  # to the first questions of the chat task at hand
        self.parts = len(self.tasks) + len(self.chat_tasks) + int(self.loss_data is not None)
        self.reported = -math.inf
        self.is_signalled = False

    # Records

    def write(self, name: str, content: dict[str, Any]) -> None:
        if self.folder and self.world.writes:
            with writing_in(self.folder, FREE_SOME_SPACE):
                write_json(self.folder / name, {"schema_version": VERSION, **content})

    def report(self, status: str, within_part: float = 0.0, **more: Any) -> None:
        """metrics.json, which `status` reads. It counts in hundredths of a part."""
        result = self.result
        done = len(result["tasks"]) + len(result["chat_tasks"]) + int(result["val_loss"] is not None) + within_part
        progress = {"steps_completed": int(100 * done), "steps_planned": 100 * self.parts}
        self.write("metrics.json", {"status": status, **progress, **more})

    def tracker(self, name: str, done_before: float = 0.0) -> Callable[[float], None]:
        """A function that is told of each further fraction of one part that is done."""
        began = time.monotonic()
        done = done_before

        def advance(fraction: float) -> None:
            nonlocal done
            done += fraction
            self.world.tick(meeting=False)
            now = time.monotonic()
            if now - self.reported > SECONDS_BETWEEN_REPORTS and done_before < done < 1:
                self.reported = now
                seconds_left = (now - began) * (1 - done) / (done - done_before)
                self.world.say(f"{name}: {done:.0%}, {seconds_left:.0f} s left")
                self.report("running", done)

        return advance

    def stop_if_asked(self) -> None:
        by_file = bool(self.folder and self.world.writes and (self.folder / "STOP").exists())
        if self.world.agree(by_file or self.is_signalled)[0]:
            raise Stopped

    def request_stop(self, *_: Any) -> None:
        self.is_signalled = True

    def identity(self) -> dict[str, Any]:
        """The head of eval.json. Results are kept from an earlier start only if this is the same."""
        subject = self.subject
        saved = subject.saved
        about: dict[str, Any] = {"model": subject.name}
        about |= dict.fromkeys(("weights", "weights_sha256", "model_metrics", "mixture"))
        if saved:
            about["weights"] = os.path.relpath(saved.path, saved.folder)
            about["weights_sha256"] = sha256_of(saved.path)
            metrics = saved.metrics()
            # By these, `report` knows whether the folder still holds this model.
            about["model_metrics"] = {key: metrics[key] for key in ("steps_completed", "val_loss") if key in metrics}
        if subject.mixture:
            about["mixture"] = subject.mixture.name
        about["data"] = self.loss_data.about if self.loss_data else None
        about["limit"] = self.args.limit or None
        return about

    def resume(self) -> None:
        request = {name: str(value) for name, value in vars(self.args).items() if name not in HARDWARE_FLAGS}
        self.head = self.world.tell(self.identity() if self.world.rank == 0 else None)
        self.task_digests = {task: task.sha256(items) for task, items in self.tasks.items()}
        digests = [*self.task_digests.values(), *(task.sha256 for task in self.chat_tasks)]
        self.request = request | self.head | {"tasks_sha256": digests}
        earlier = read_json(self.folder / "unfinished.json") if self.folder and self.world.rank == 0 else {}
        earlier = self.world.tell(earlier)
        if earlier.get("request") == self.request:
            self.result = earlier["result"]
            self.answers = earlier["answers"]
            self.world.say("resumed: what was finished is kept")

    def keep(self, within_part: float = 0.0) -> None:
        self.write("unfinished.json", {"request": self.request, "result": self.result, "answers": self.answers})
        self.report("running", within_part)

    # The model

    def choose_precision(self) -> str:
        """The run's own where this device has it, so that its val_loss is repeated."""
        capability = min(self.world.gather(capability_of(self.world.device)))
        cfg = Config(precision=self.args.precision)
        saved = self.subject.saved
        if cfg.precision == "auto" and not saved:
            return "fp32"  # as published scores are
        if cfg.precision == "auto" and saved:
            own = saved.about["precision"]
            cfg.cpu_bf16 = own == "bf16"
            if own == "fp32" or (own == "fp16" and capability >= 7):
                return own
        return choose_precision(cfg, capability)

    def batch_rows(self, length: int) -> int:
        usual = 8 if self.world.device.type == "cuda" else max(1, CPU_BATCH_TOKENS // length)
        return self.args.device_batch_size or usual

    def load(self) -> None:
        subject = self.subject
        self.precision = self.choose_precision()
        self.world.say(
            f"model: {subject.name}, on {self.world.size} x {device_name(self.world.device)} in {self.precision}"
        )
        for note in subject.notes:
            self.world.say(f"note: {note}")
        if subject.saved:
            self.model = subject.saved.load(self.world.device, self.precision)
            if needs_check(subject.saved, self.precision):
                self.refuse_wrong_model(subject.saved)
        elif subject.hub:
            self.hub_scorer = subject.hub.load(self.world.device, self.precision)

    def refuse_wrong_model(self, saved: SavedModel) -> None:
        """As the run's job would at its end."""
        problem = ""
        if self.world.rank == 0:
            rows = self.loss_data.rows.first_few() if self.loss_data and self.loss_data.rows else []
            for precision in dict.fromkeys(["fp32", self.precision]):
                problem = problem or problem_of_model(in_precision(self.model, precision), self.model.phase, rows)
        if problem := self.world.tell(problem):
            raise WrongLoss(f"in {saved.path} {problem}")

    def batch_tokens(self, context: int) -> int:
        """For the prompts of tasks, which are rarely as long as a long context."""
        length = min(context, 2048)
        return self.batch_rows(length) * length

    def task_model(self) -> GPT:
        if self.world.device.type == "cpu" and self.args.precision == "auto":  # the same answers on every CPU
            return in_precision(self.model, "fp32")
        return self.model

    def task_scorer(self) -> scoring.Scorer:
        if self.subject.hub:
            return self.hub_scorer
        with torch.no_grad():
            return scoring.RunScorer(self.task_model(), self.subject.bos)

    def encoder(self) -> Callable[[str], list[int]]:
        encode = self.subject.codec().encode
        # JSON can hold half a surrogate pair, which UTF-8 cannot.
        return lambda text: [self.subject.bos, *encode(text.encode(errors="replace").decode())]

    # The loss

    def bytes_to_predict(self, loss_data: LossData) -> int:
        """0 if the model's tokens leave some out, as those would cost it no bits."""
        if loses_text(self.subject.codec(), loss_data.documents):
            self.world.say(
                "note: there are no bits per byte, as the model's tokenizer loses a part of this text, "
                "such as whitespace, case or unknown characters"
            )
            return 0
        return loss_data.about["bytes"]

    def my_rows(self, loss_data: LossData) -> tuple[Rows, int]:
        """This rank's rows, and the number on all ranks."""
        world = self.world
        cfg = self.subject.cfg
        if loss_data.documents:
            rows = text_rows(loss_data.documents, self.encoder(), cfg.seq_len)
            size = self.bytes_to_predict(loss_data) if world.rank == 0 else 0
            return text_share(rows[world.rank :: world.size], self.subject.bos, size), len(rows)
        assert loss_data.rows
        if self.subject.saved:
            take_rows_of_older_trainer(self.model, loss_data.rows, cfg)
        return validation_share(loss_data.rows, world), len(loss_data.rows)

    def token_losses(self, rows: Tensor, total: int, advance: Callable[[float], None]) -> Tensor:
        """[N, T], on the host. Every rank takes as many turns as the busiest."""
        size = self.batch_rows(rows.size(1) - 1)
        turns = ceil_div(total, size * self.world.size)
        losses = torch.zeros(len(rows), rows.size(1) - 1, dtype=torch.float64)
        for turn in range(turns):
            span = slice(turn * size, (turn + 1) * size)
            batch = self.world.send(rows[span].contiguous())
            if len(batch) and self.subject.hub:
                losses[span] = self.hub_scorer.token_losses(batch).cpu()
            elif len(batch):
                with fast_products(self.world.device):
                    losses[span] = self.model.token_losses(batch, self.model.phase).cpu()
            advance(1 / turns)
            self.stop_if_asked()
        return losses

    def score_loss(self, loss_data: LossData) -> None:
        rows, total = self.my_rows(loss_data)
        mixture = self.subject.mixture
        advance = self.tracker("loss")
        if mixture:
            log_p = torch.full(rows.is_scored.shape, -math.inf, dtype=torch.float64)
            members = len(mixture.weights)
            loaded = self.subject.saved
            for path, weight in mixture.weights.items():
                member = SavedModel.open(path)
                if loaded and not is_the_same_model(loaded, member):
                    loaded = member
                    self.model = member.load(self.world.device, self.precision)
                take_member(self.model, path)
                its_losses = self.token_losses(rows.tokens, total, lambda part: advance(part / members))
                log_p = torch.logaddexp(log_p, math.log(weight) - its_losses)
            losses = -log_p
        else:
            losses = self.token_losses(rows.tokens, total, advance)
        self.result |= total_loss(losses, rows, self.world)._asdict()
        if self.subject.saved and loss_data.about["own"]:
            refuse_another_loss(self.subject.saved, self.precision, self.result["val_loss"], mixture)

    # The tasks

    def score_task(self, task: Task, items: Sequence[Item], scorer: scoring.Scorer) -> dict[str, Any]:
        world = self.world
        encode = self.encoder()
        advance = self.tracker(task.label)
        most_tokens = self.batch_tokens(scorer.context)
        correct = 0
        cropped = 0
        for first in range(0, len(items), ROUND * world.size):
            in_round = range(first, min(len(items), first + ROUND * world.size))
            mine = in_round[world.rank :: world.size]
            questions = [task.question(items, index, encode, scorer.context) for index in mine]
            if any(question.is_cropped for question in questions):  # only then is the model probed for longer ones
                questions = [task.question(items, index, encode, scorer.longest_prompt) for index in mine]

            def on_batch(part: float, share: float = len(in_round) / len(items)) -> None:
                advance(part * share)

            scores = scoring.score_items(scorer, [question.prompts for question in questions], most_tokens, on_batch)
            for index, question, its_scores in zip(mine, questions, scores, strict=True):
                correct += task.is_right(items[index], question, its_scores)
                cropped += question.is_cropped
            if in_round.stop < len(items):  # a finished task is kept first
                self.stop_if_asked()
        correct, cropped = world.sum(torch.tensor([correct, cropped], device=world.device)).tolist()
        accuracy = correct / len(items)
        counts = {"correct": correct, "count": len(items), "sha256": self.task_digests[task]}
        return counts | {"accuracy": accuracy, "centered": task.centered(accuracy), "cropped": cropped}

    def score_tasks(self) -> None:
        scorer = self.task_scorer()
        for task, items in self.tasks.items():
            if task.label not in self.result["tasks"]:
                self.stop_if_asked()
                self.result["tasks"][task.label] = self.score_task(task, items, scorer)
                self.keep()
            self.world.say(task_line(task.label, self.result["tasks"][task.label]))

    # The chat tasks

    def answer_all(self, task: ChatTask, scorer: ChatScorer) -> None:
        """In each round, every rank answers one group. The answers are kept after it, as generating them is slow."""
        world = self.world
        total = len(task.questions)
        advance = self.tracker(task.label, done_before=len(self.answers) / total)
        groups = chat_scoring.groups_of(task, len(self.answers), self.args.device_batch_size)
        for first in range(0, len(groups), world.size):
            self.stop_if_asked()
            mine = groups[first + world.rank] if first + world.rank < len(groups) else []
            for answers in world.gather(scorer.answer(mine) if mine else []):
                self.answers += answers
                advance(len(answers) / total)
            self.keep(within_part=len(self.answers) / total)

    def write_answers(self, task: ChatTask) -> None:
        """A score alone does not show why a model fails, such as by leaving out the `#### `."""
        if not self.folder or not self.world.writes:
            return
        name = "questions" if task.is_own else task.label
        with writing_in(self.folder, FREE_SOME_SPACE), atomic(self.folder / f"answers_{name}.jsonl") as file:
            for question, answer in zip(task.questions, self.answers, strict=True):
                line = {"question": question.message, "expected": getattr(question, "answer", None), **answer}
                file.write(json.dumps(line).encode() + b"\n")

    def score_chat_tasks(self) -> None:
        assert self.subject.saved
        if any(isinstance(task.questions[0], CodeQuestion) for task in self.chat_tasks):
            execution.require_a_working_python()
        scorer = ChatScorer(
            self.task_model(),
            ChatFormat.of(self.subject.saved),
            self.batch_tokens(self.subject.cfg.seq_len),
            tick=lambda: self.world.tick(meeting=False),
        )
        scores = self.result["chat_tasks"]
        for task in self.chat_tasks:
            if task.label not in scores:
                self.answer_all(task, scorer)
                self.write_answers(task)
                scores[task.label] = chat_scoring.score_of(task, self.answers)
                self.answers = []
                self.keep()
            self.world.say(task_line(task.label, scores[task.label], CROPPED_IN_CHAT))

    # All of it

    def means(self) -> dict[str, float]:
        """CORE and ChatCORE, each only if all of it was scored."""
        means = {}
        tasks = self.result["tasks"]
        is_cut_short = any(task.is_cut_short(len(items)) for task, items in self.tasks.items())
        if tasks.keys() >= core_tasks.CORE and not self.args.limit and not is_cut_short:
            means["core"] = statistics.fmean(tasks[label]["centered"] for label in sorted(core_tasks.CORE))
            cropped = sum(tasks[label]["cropped"] for label in core_tasks.CORE)
            self.world.say(f"CORE {means['core']:.4f}{cropped_in_words(cropped)}")
        elif tasks:
            self.world.say("there is no CORE score: that takes every item of all its 22 tasks")

        if (mean := chat_core(self.result["chat_tasks"])) is not None:
            means["chat_core"] = mean
            self.world.say(f"ChatCORE {mean:.4f}")
        elif self.args.chat_tasks:
            self.world.say("there is no ChatCORE score: that takes every question of --chat-tasks standard,humaneval")
        return means

    def work(self) -> None:
        self.resume()
        self.report("running")
        self.load()
        if self.loss_data:
            if self.result["val_loss"] is None:
                self.score_loss(self.loss_data)
                self.keep()
            self.world.say(loss_line(self.result, self.head))
        if self.tasks:
            self.score_tasks()
        if self.chat_tasks:
            self.score_chat_tasks()

        self.write("eval.json", self.head | {"precision": self.precision} | self.result | self.means())
        self.report("completed")
        if self.folder and self.world.writes:
            (self.folder / "unfinished.json").unlink(missing_ok=True)
            self.world.say(f"wrote {self.folder / 'eval.json'}")

    def run(self) -> None:
        if self.folder and self.world.writes:
            if (self.folder / "config.json").exists():
                raise UserError(f"{self.folder} holds a model: give --run-dir a folder for the evaluation alone")
            with writing_in(self.folder, FREE_SOME_SPACE):
                self.claim = lock(self.folder)
        try:
            self.work()
        except Stopped:
            self.report("stopped")
            self.world.say("stopped; what was finished is kept, and the evaluation can be resumed")
            if self.folder and self.world.writes:
                (self.folder / "STOP").unlink(missing_ok=True)
        except torch.OutOfMemoryError:
            self.fail(UserError("out of memory: resume with a lower --device-batch-size, or on a larger GPU"))
        except UserError as error:
            self.fail(error)

    def fail(self, error: UserError) -> None:
        with contextlib.suppress(DiskFull):
            self.report("failed", error=str(error), cause=error.cause)
        raise error from None


def loss_line(result: dict[str, Any], head: dict[str, Any]) -> str:
    line = f"val_loss {result['val_loss']:.4f}"
    if result["bits_per_byte"]:
        line += f", {result['bits_per_byte']:.4f} bits per byte"
    line += f", on {result['tokens']:,} tokens of {head['data']['path']}"
    line += PACKING_IN_WORDS.get(head["data"].get("packing"), "")
    if head["mixture"]:
        line += f" ({head['mixture']})"
    return line


def task_line(label: str, score: dict[str, Any], how_cropped: str = CROPPED_IN_CORE) -> str:
    line = f"{label}: {score['correct']} of {score['count']}, accuracy {score['accuracy']:.4f}"
    return f"{line}, centered {score['centered']:.4f}{cropped_in_words(score['cropped'], how_cropped)}"


def cropped_in_words(count: int, how_cropped: str = CROPPED_IN_CORE) -> str:
    return f"; {count} of the items were {how_cropped}" if count else ""


def main() -> None:
    try:
        args = parse(sys.argv[1:])
        refuse_repeated_flags(sys.argv[1:])
    except UserError as error:
        leave(1, f"error: {error}")

    def evaluate(_: Config, world: World) -> None:
        evaluation = Evaluation(args, world)
        signal.signal(signal.SIGTERM, evaluation.request_stop)
        evaluation.run()

    sys.argv[1:] = [f"--device={args.device}"]  # all that `launch` needs to join the ranks
    launch(evaluate, Config)
