"""The job `eval`: score MODEL on DATA_DIR's validation tokens, on a text, on CORE's tasks or on chat tasks."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import UserError
from ...files import read_json
from ...formatting import MINUTE, duration, plural, shortlist, size
from ...paths import with_our_commands
from ...plan import Resources, Stage, TrainingData
from .. import data, estimate, resources, trainer
from ..code import snapshot
from ..draft import Draft, FoundModel

SET_FOR_YOU = {"--model": "MODEL", "--bundle": "EVAL_BUNDLE", "--run-dir": "RUNS_DIR and RUN_NAME"}
BYTES_PER_PARAMETER = 8  # the weights in fp32, and as much again while they are loaded
SECONDS_TO_LOAD_A_MEMBER = 10
SECONDS_PER_REPLY_TOKEN = 0.001  # a decoding step of 32 replies takes about 30 ms, even on a fast GPU
USUAL_PARAMETERS = 1_500_000_000  # of a model that cannot be seen yet: that of the one-hour track


@dataclass(frozen=True)
class Work:
    """The answer of `train describe-eval`. What cannot be seen from here keeps its default."""

    has_loss: bool
    notes: list[str]

    model_folder: str = ""
    model_files: list[str] = field(default_factory=list)
    trainer: str = ""
    tiktoken_files: list[str] = field(default_factory=list)
    parameters: int = 0
    flops_per_token: float = 4 * USUAL_PARAMETERS
    members: int = 1

    missing: str = ""  # why the data cannot be read
    loss_tokens: int = 10**7
    is_own_data: bool = False
    data_files: dict[str, list[str]] = field(default_factory=dict)  # by split
    fingerprint: str = ""
    input_val_bin: str = ""  # as given, or the run's own
    unseen: str = ""  # the digest of what is scored, if the model's training tokens were searched for it

    bundle: str = ""
    bundle_files: list[str] = field(default_factory=list)
    tasks: dict[str, int] = field(default_factory=dict)  # each one's items
    task_tokens: int = 0
    is_core: bool = False

    chat_data: str = ""  # the folder of the chat tasks' files
    chat_files: list[str] = field(default_factory=list)
    chat_tasks: dict[str, int] = field(default_factory=dict)  # each one's questions
    chat_prompt_tokens: int = 0
    reply_tokens: int = 0  # the most that are generated
    runs_code: bool = False


def is_on_volume(draft: Draft, path: str) -> bool:
    return draft.traits.has_volume and Path(path).is_relative_to(draft.site.kubernetes.mount)


def can_see(draft: Draft, path: str) -> bool:
    """Whether this machine has what the job will find at a path."""
    return not is_on_volume(draft, path) or Path(draft.site.kubernetes.mount, "slowrun").exists()


def pin_paths(draft: Draft) -> None:
    """Make the paths absolute, since the job starts in another directory, as a resume may."""
    for flag, name in SET_FOR_YOU.items():
        if trainer.last_value(draft.flags, flag) is not None:
            raise UserError(f"{flag} is set for you: use {name}")
    for flag in ("--text", "--input-bin", "--input-val-bin", "--questions", "--chat-data"):
        path = trainer.last_value(draft.flags, flag)
        if path:
            draft.flags = [*trainer.without(draft.flags, flag), f"{flag}={trainer.absolute(path)}"]
    trainer.pin_places(draft, "--training-data")
    draft.pin(EVAL_BUNDLE=trainer.absolute(draft.settings["EVAL_BUNDLE"]))


def find_model(draft: Draft) -> FoundModel | None:
    """None for a model in transformers' format, and for one on a volume that cannot be seen."""
    given = draft.settings["MODEL"]
    if not given:
        draft.refuse_unless_dry(f"{draft.job} needs MODEL: a run, a file of weights, or hf:NAME")
        return None
    name = given.removeprefix("hf:")
    if name != given:
        if os.path.isdir(trainer.absolute(name)):
            draft.pin(MODEL=f"hf:{trainer.absolute(name)}")
        return None
    if not can_see(draft, given):
        return None
    model = draft.surroundings.find_model(given)
    if model.is_training and not model.can_be_awaited:
        raise UserError(
            f"{model.name} is still training, and this job cannot wait for it: "
            "submit when it has finished, or name a checkpoint's file"
        )
    if draft.traits.has_volume and not model.on_volume:
        raise UserError(f"the pods cannot see {model.path}: give MODEL a run on their volume, or hf:NAME")
    draft.pin(MODEL=str(model.path))
    return model


def take_own_validation(draft: Draft, model: FoundModel) -> None:
    """A run that was given --input-val-bin is scored on that, unless other data is named than the run had."""
    if any(trainer.last_value(draft.flags, flag) for flag in ("--input-bin", "--input-val-bin", "--text")):
        return
    if "--no-val" in draft.flags or draft.is_resume:
        return
    # The model may be a file in a checkpoint's folder, within a point's folder.
    candidates = [folder / "run.json" for folder in (model.path, *model.path.parents[:3])]
    record = {}
    for path in candidates:
        if path.is_file():
            record = read_json(path)
            break
    flags = record.get("flags", [])
    has_same_setting = record.get("settings", {}).get("DATA_DIR") == draft.settings["DATA_DIR"]
    if has_same_setting and trainer.last_value(flags, "--input-val-bin"):
        for flag in ("--input-bin", "--input-val-bin"):
            place = trainer.last_value(flags, flag)
            if place:
                draft.flags = [*draft.flags, f"{flag}={place}"]


def questions_copy(draft: Draft) -> Path:
    """Where the job keeps the file of --questions. Its suffix says how it is read."""
    given = trainer.last_value(draft.flags, "--questions") or ""
    return draft.folder / ("questions.parquet" if given.endswith(".parquet") else "questions.jsonl")


def questions_at_hand(draft: Draft, model: FoundModel | None) -> Path | None:
    """The file to check and to copy. None if only the job can read it, as when an earlier job has yet to write it."""
    given = trainer.last_value(draft.flags, "--questions")
    if draft.is_resume and questions_copy(draft).exists():
        return questions_copy(draft)
    if not given or not can_see(draft, given):
        return None
    if model and model.is_training and not os.path.exists(given):
        return None
    return Path(given)


def ask(draft: Draft, model: FoundModel | None, data_dir: str) -> Work:
    settings = draft.settings
    given = settings["MODEL"]
    flags = [f"--model={given}", f"--input-bin={data_dir}", f"--bundle={settings['EVAL_BUNDLE']}", *draft.flags]
    if draft.is_resume and (draft.folder / "text.txt").exists():
        flags.append(f"--text={draft.folder / 'text.txt'}")
    questions = questions_at_hand(draft, model)
    if questions:
        flags += [f"--questions={questions}", f"--questions-name={trainer.last_value(draft.flags, '--questions')}"]
    is_training = model and model.is_training
    request = {
        "flags": flags,
        "has_model": can_see(draft, given.removeprefix("hf:")) and not is_training,
        "has_data": can_see(draft, data_dir),
        "has_text": can_see(draft, trainer.last_value(draft.flags, "--text") or ""),
        "has_bundle": can_see(draft, settings["EVAL_BUNDLE"]),
        "has_chat_data": can_see(draft, trainer.last_value(draft.flags, "--chat-data") or ""),
        "has_questions": bool(questions),
        "fetch": not draft.dry and not draft.traits.has_volume,  # pods fetch a model for themselves
        "fetch_bundle": not draft.dry or os.path.isfile(settings["EVAL_BUNDLE"]),
        "cache": settings["CACHE_DIR"],
    }
    return Work(**draft.surroundings.ask(draft.command("describe-eval"), request))


def carry(draft: Draft, place: str, root: str, files: Iterable[str]) -> str:
    """Where the job finds a folder's files: where they are if it can see them, and else in its own folder."""
    if draft.traits.shares_disk:
        draft.reads.append(root)
        return root
    if is_on_volume(draft, root):
        return root
    for name in files:
        if Path(name).is_relative_to(root):
            travelling = draft.copies if draft.traits.has_volume else draft.links
            travelling[f"{place}/{os.path.relpath(name, root)}"] = Path(name)
    return str(draft.folder / place)


def carry_trainer(draft: Draft, path: Path) -> None:
    """Send the trainer to where load_model looks for it: by its digest, or for format 1 by its run's run.json."""
    run = next((folder for folder in path.parents if (folder / "run.json").exists()), None)
    is_kept = path.name.startswith("trainer") or path.parent.name == ".trainers"
    is_in_code_snapshot = run and (run / "project") in path.parents
    if is_kept and not is_in_code_snapshot:
        draft.links["model/trainer.py"] = path
        if run:  # a bundle finds its modules there
            for name, file in snapshot.files_under(run / "project", "project"):
                draft.links[f"model/{name}"] = file
    elif run:
        names = ["run.json", str(path.relative_to(run))]
        names += [name for name, _ in snapshot.files_under(run / "project", "project")]
        for name in names:
            draft.links[f"model/{name}"] = run / name


def model_flags(draft: Draft, model: FoundModel | None, work: Work) -> list[str]:
    given = draft.settings["MODEL"]
    if draft.traits.has_volume:
        if given.startswith("hf:/") and not is_on_volume(draft, given.removeprefix("hf:")):
            raise UserError(f"the pods cannot see {given}: put that folder on their volume")
        place = model.on_volume if model else given
    elif not work.model_folder:  # it is still training, or has not been fetched for a dry run
        if model:
            draft.reads.append(str(model.path))
        place = given
    else:
        folder = carry(draft, "model", work.model_folder, work.model_files)
        if not model:
            place = f"hf:{folder}"
        else:
            within_folder = os.path.relpath(model.path, work.model_folder)
            place = os.path.normpath(Path(folder, within_folder))
        if draft.traits.named_hosts and work.trainer:
            carry_trainer(draft, Path(work.trainer))
        if draft.traits.named_hosts and work.tiktoken_files:
            cache = os.path.dirname(work.tiktoken_files[0])
            draft.env["TIKTOKEN_CACHE_DIR"] = carry(draft, "tiktoken", cache, work.tiktoken_files)
    if place == given:
        return [f"--model={given}"]
    name = work.model_folder if model and work.model_folder else given
    return [f"--model={place}", f"--model-name={name}"]


def task_flags(draft: Draft, work: Work) -> list[str]:
    given = draft.settings["EVAL_BUNDLE"]
    pods_fetch_it = draft.traits.has_volume and (not given or "://" in given or is_on_volume(draft, given))
    if work.bundle and not pods_fetch_it:
        folder = carry(draft, "bundle", work.bundle, work.bundle_files)
        return [f"--bundle={folder}"]
    if given and trainer.last_value(draft.flags, "--tasks"):
        return [f"--bundle={given}"]
    return []


def text_flags(draft: Draft) -> list[str]:
    """The job gets a copy of the text, so that a later edit of the file does not change what is scored."""
    text = trainer.last_value(draft.flags, "--text")
    if not text:
        return []
    if is_on_volume(draft, text):
        return [f"--text={text}"]
    copy = draft.folder / "text.txt"
    draft.copies[copy.name] = copy if draft.is_resume else Path(text)
    if not draft.is_resume:
        draft.note_original(text)
    return [f"--text={copy}", f"--text-name={text}"]


def chat_flags(draft: Draft, model: FoundModel | None, work: Work) -> list[str]:
    """The job gets the files that were checked here, as its node may have no internet. Pods fetch their own."""
    flags = []
    folder = trainer.last_value(draft.flags, "--chat-data")
    if work.chat_data and (folder or not draft.traits.has_volume):
        folder = carry(draft, "chat_data", work.chat_data, work.chat_files)
    if folder:
        flags.append(f"--chat-data={folder}")

    given = trainer.last_value(draft.flags, "--questions")
    questions = questions_at_hand(draft, model)
    if questions:
        copy = questions_copy(draft)
        draft.copies[copy.name] = questions
        if questions != copy:
            draft.note_original(questions)
        flags += [f"--questions={copy}", f"--questions-name={given}"]
    elif given:
        flags.append(f"--questions={given}")
        if not is_on_volume(draft, given):
            draft.reads.append(os.path.dirname(given))
            draft.say("note", f"{given} does not exist yet, so it is checked only when the job starts")
    return flags


def wait_for_inputs(draft: Draft, model: FoundModel | None, work: Work, data_dir: str) -> list[Path]:
    needs = []
    preparation = data.find_preparation(draft, data_dir) if work.missing else None
    if preparation:
        needs += data.wait_for(draft, preparation, data_dir)
    elif work.missing:
        message = with_our_commands(work.missing) + data.near_data(data_dir)
        saved = read_json(model.path / "config.json") if model else {}
        own = saved.get("config", {}).get("input_bin")
        if own and own != data_dir:
            message = f"there are no token files at {data_dir}: for the run's own data, set DATA_DIR={own}"
        draft.refuse_unless_dry(message)
    if model and model.is_training:
        draft.after = [*draft.after, model.job]
        needs.append(Path(model.on_volume) if draft.traits.has_volume else model.path)
    return needs


def summarise(draft: Draft, model: FoundModel | None, work: Work, data_dir: str) -> None:
    name = model.name if model else draft.settings["MODEL"]
    if model and model.is_training:
        name += f", once job {model.job} has trained it"
    draft.say("model", name)
    if work.has_loss:
        place = trainer.last_value(draft.flags, "--input-val-bin") or data_dir
        line = trainer.last_value(draft.flags, "--text") or f"the validation tokens of {place}"
        if work.is_own_data:
            line += ", which are the run's own"
        if work.members > 1:
            line += f", by a mixture of {work.members} checkpoints"
        draft.say("loss", f"on {line}")
    if work.tasks:
        which = "all of CORE" if work.is_core else shortlist(list(work.tasks))
        draft.say("tasks", f"{which}: {plural(sum(work.tasks.values()), 'item')}")
    elif wanted := trainer.last_value(draft.flags, "--tasks"):
        draft.say("tasks", f"{wanted}, which the estimate leaves out, as their files are not here yet")
    if work.chat_tasks:
        questions = plural(sum(work.chat_tasks.values()), "question")
        draft.say("tasks", f"{', '.join(work.chat_tasks)}: {questions} in a chat")
    if work.runs_code:
        draft.say("warning", "HumanEval runs the code that the model writes, as you, under limits but in no sandbox")
    for note in work.notes:
        draft.say("note", note)


def sized(draft: Draft, hardware: Resources, work: Work) -> tuple[Resources, float]:
    """The resources, with memory and time for this work, and its estimated seconds."""
    gpu = None if draft.on_cpu else hardware.gpu
    need = BYTES_PER_PARAMETER * (work.parameters or USUAL_PARAMETERS)
    if gpu:
        resources.require_local_gpus(draft, hardware)
        if gpu.memory_gb and 2 * work.parameters > gpu.memory_gb * trainer.GIB:  # even in 16 bits
            raise UserError(
                f"the weights take {size(2 * work.parameters)} or more on each GPU: choose a larger GPU_TYPE"
            )
        flops = 1e12 * (gpu.tflops or estimate.UNKNOWN_TFLOPS) * estimate.MFU_EAGER / 2
    else:
        flops = estimate.CPU_FLOPS_PER_CORE * hardware.cpus / hardware.processes
    tokens = work.task_tokens + work.chat_prompt_tokens + work.reply_tokens
    if work.has_loss:
        tokens += work.members * work.loss_tokens
    scoring = tokens * work.flops_per_token / (flops * hardware.ranks)  # seconds
    scoring += SECONDS_TO_LOAD_A_MEMBER * work.members
    scoring += SECONDS_PER_REPLY_TOKEN * work.reply_tokens / hardware.ranks
    if work.parameters:
        draft.say("estimate", f"{duration(estimate.START_SECONDS + scoring)} in all")
    gigabytes_per_process = 2 + need / trainer.GIB
    hardware = resources.need_memory(draft, hardware, hardware.processes * gigabytes_per_process)
    # An evaluation saves no progress, so it asks for twice its estimate.
    time_limit = max(15 * MINUTE, estimate.START_SECONDS + 2 * scoring)
    hardware = resources.with_time(draft, hardware, time_limit)
    return hardware, estimate.START_SECONDS + scoring


def stages(draft: Draft) -> list[Stage]:
    pin_paths(draft)
    if draft.traits.has_queue and not draft.settings["NUM_GPUS"] and not draft.settings["NUM_NODES"]:
        draft.pin(NUM_GPUS="1")  # it starts sooner than a node's worth, and is enough
    hardware = resources.for_training(draft)
    draft.on_cpu = not hardware.gpus or trainer.last_value(draft.flags, "--device") == "cpu"
    model = find_model(draft)
    if model:
        take_own_validation(draft, model)
    data_dir = trainer.last_value(draft.flags, "--input-bin") or draft.settings["DATA_DIR"]
    work = ask(draft, model, data_dir) if draft.settings["MODEL"] else Work(has_loss=True, notes=[])
    if work.input_val_bin and not trainer.last_value(draft.flags, "--input-val-bin"):
        draft.flags = [*draft.flags, f"--input-val-bin={work.input_val_bin}"]
    summarise(draft, model, work, data_dir)
    needs = wait_for_inputs(draft, model, work, data_dir)

    words = [*draft.job_command("eval"), *model_flags(draft, model, work), *task_flags(draft, work)]
    words.append("--device=cuda" if hardware.gpus else "--device=cpu")
    if work.has_loss and not trainer.last_value(draft.flags, "--text"):
        val_bin = trainer.last_value(draft.flags, "--input-val-bin") or ""
        files = work.data_files
        draft.data = TrainingData(data_dir, val_bin, files.get("train", []), files.get("val", []), work.fingerprint)
        words.append(f"--input-bin={data_dir}")
    if work.unseen:  # the job may not see the training tokens
        words.append(f"--unseen={work.unseen}")
    other_flags = draft.flags
    for flag in ("--text", "--questions", "--chat-data"):
        other_flags = trainer.without(other_flags, flag)
    words += [*other_flags, *text_flags(draft), *chat_flags(draft, model, work)]
    hardware, seconds = sized(draft, hardware, work)
    # It takes no steps, so the supervisor must judge its progress as it does another's program.
    stage = Stage(
        "job",
        hardware,
        words,
        draft.folder,
        foreign=True,
        needs=needs,
        estimated_seconds=seconds,
        longest_point_seconds=seconds if work.parameters else 0,
    )
    return [stage]
