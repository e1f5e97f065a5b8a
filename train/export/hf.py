"""Write a run's model as a folder that transformers loads. Nothing is uploaded.

    python train export-hf runs/NAME DIR

The folder is loaded again, and appears only if it gives the model's logits and the tokenizer's ids.
"""

from __future__ import annotations

import json
import math
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from evaluation import hub_model
from export import hf_chat, hf_tokenizer, model_card, staging
from export.hf_forms import FORMS, Form, shipped_code
from export.own_code import CannotExport
from harness.cpu_products import fast_products
from harness.errors import UserError, first_line, is_disk_full, writing_in
from harness.files import write_json
from harness.flags import Parser
from inference.conversation import ChatFormat
from inference.runner import TOLERANCE, Runner
from inference.saved_model import SavedModel
from train_gpt import GPT

SAMPLE = "It's 1234567 o'clock,\tWE'LL see:  naïve café\n\n   x=f(y)/z; 日本語 🙂 ÿ "


def run_name(saved: SavedModel) -> str:
    """As commands take it: RUN, or RUN/POINT. It is no path, as the folder may be published."""
    folder = saved.folder
    return f"{folder.parent.name}/{folder.name}" if (folder.parent / "run.json").exists() else folder.name


def write_texts(texts: dict[str, str], folder: Path) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, "utf-8")


def write_model(form: Form, saved: SavedModel, pad: int | None, folder: Path) -> None:
    bos = saved.about["bos"]
    ids = {"bos_token_id": bos, "eos_token_id": bos, "pad_token_id": pad}
    generation = ids | {"use_cache": form.config.get("use_cache", True)}
    if saved.is_chat_model:
        generation |= hf_chat.generation_settings(ChatFormat.of(saved))
    write_json(folder / "config.json", form.config | ids | {"tie_word_embeddings": False, "dtype": "float32"})
    write_json(folder / "generation_config.json", generation)
    weights = folder / "model.safetensors"
    about = {"format": "pt", "exported_from": run_name(saved)}
    save_file({name: x.contiguous() for name, x in form.tensors.items()}, weights, about)
    shutil.copymode(folder / "config.json", weights)  # the library makes it private
    write_texts(form.code, folder)


class Reference:
    """The model's own logits, which the exported model must give: for a row of the whole context, and a short one."""

    def __init__(self, saved: SavedModel, model: GPT) -> None:
        runner = Runner(model, saved.about["bos"])
        row = runner.probe(model.cfg.seq_len + 1)
        text = [runner.bos, *saved.codec().encode(SAMPLE)][: model.cfg.seq_len - 1]
        self.rows = [row[None, :-1], torch.tensor([text])]
        with fast_products(model.device):
            self.expected = [runner.all_logits(tokens) for tokens in self.rows]
            runner.check_logits(row, self.expected[0][0])

    def logits_with_a_cache(self, loaded: Any) -> Tensor:
        """Of the whole row, whose last tokens come one at a time."""
        whole = self.rows[0]
        cache = hub_model.library().DynamicCache()
        pieces = whole.split([whole.size(1) - 3, 1, 1, 1], dim=1)
        return torch.cat([loaded(piece, past_key_values=cache).logits for piece in pieces], 1)

    def error_of(self, folder: Path, form: Form) -> float:
        """The largest difference in a logit. The short row is given padding."""
        auto = hub_model.library().AutoModelForCausalLM
        try:
            loaded, found = auto.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
            if strays := [*found["missing_keys"], *found["unexpected_keys"]]:
                raise CannotExport(f"its weights and its code disagree on {strays[0]}")
            whole, short = self.rows
            padded = torch.cat([short[:, :1], short], 1)
            mask = (torch.arange(padded.size(1)) > 0).long()[None]
            with fast_products(whole.device):
                pairs = [
                    (loaded(whole, use_cache=False).logits, self.expected[0]),
                    (loaded(padded, attention_mask=mask, use_cache=False).logits[:, 1:], self.expected[1]),
                ]
                if "overlap" in form.config:  # an edit's own code has a cache that no test has seen
                    pairs.append((self.logits_with_a_cache(loaded), self.expected[0]))
                    pairs.append((loaded(padded, attention_mask=mask).logits[:, 1:], self.expected[1]))
            return max((a - b).abs().max().nan_to_num(torch.inf).item() for a, b in pairs)
        except CannotExport:
            raise
        except Exception as error:  # edited code may fail in any way
            if is_disk_full(error):  # transformers copies the code
                raise
            if isinstance(error, FileNotFoundError) and error.filename:
                name = Path(error.filename).name
                raise CannotExport(f"it reads the file {name}, where an export needs the values in the code") from None
            raise CannotExport(f"transformers cannot run it ({type(error).__name__}: {first_line(error)})") from None


def write_faithful_form(saved: SavedModel, model: GPT, pad: int | None, scratch: Path) -> tuple[Path, Form, float]:
    """The folder, the form that it has, and its largest error."""
    reference = Reference(saved, model)
    for make in FORMS:
        folder = scratch / make.__name__
        try:
            form = make(model)
            folder.mkdir()
            write_model(form, saved, pad, folder)
            if (error := reference.error_of(folder, form)) < TOLERANCE:
                return folder, form, error
            why = f"its logits would be off by {error:.2g}"
        except (CannotExport, KeyError, RuntimeError) as obstacle:  # an edit may have removed or reshaped a parameter
            why = str(obstacle)
        shutil.rmtree(folder, ignore_errors=True)
    raise UserError(
        f"this edited model cannot be exported faithfully, so nothing is written: {why}. Change that in a copy of its "
        f"trainer, and export the run that takes over the weights: INIT_FROM={shlex.quote(str(saved.path))} "
        "TRAINER=COPY bash submit.sh train -- --init-lr-factor 0 --max-train-steps 1"
    )


def check_tokenizer(saved: SavedModel, folder: Path) -> None:
    loaded = hub_model.library().AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    if loaded(SAMPLE).input_ids != [saved.about["bos"], *saved.codec().encode(SAMPLE)]:
        raise UserError("transformers would give other ids than the run's tokenizer, so nothing is written")
    if saved.is_chat_model:
        hf_chat.check_template(loaded, ChatFormat.of(saved), SAMPLE)


def write_folder(saved: SavedModel, scratch: Path) -> tuple[Path, Form]:
    saved.codec()
    saved.require_trainer()
    tokenizer_files, pad = hf_tokenizer.files_of(saved)
    model = saved.load(torch.device("cpu"), "fp32")
    folder, form, error = write_faithful_form(saved, model, pad, scratch)
    write_texts(tokenizer_files, folder)
    check_tokenizer(saved, folder)
    write_texts(shipped_code("run_lm_eval.py"), folder)
    write_texts({"README.md": model_card.card_for(saved, model, form, error, pad)}, folder)
    if saved.is_chat_model:
        write_texts(hf_chat.calculator_code(), folder)
    return folder, form


@torch.no_grad()
def export(saved: SavedModel, target: Path, owns_process: bool = False) -> Form:
    """With `owns_process`, transformers is not imported yet, and can be kept from copying code into the home."""
    gigabytes = 4 * sum(map(math.prod, saved.shapes.values())) / 1e9
    fix = f"the weights take {gigabytes:.2g} GB, so free that much there, or choose another folder"
    with writing_in(target, fix), staging.scratch_for(target) as scratch:
        if owns_process:
            os.environ["HF_MODULES_CACHE"] = str(scratch / "modules")
        hub_model.library()
        folder, form = write_folder(saved, scratch)
        staging.publish(folder, target)
    return form


def export_as_asked() -> None:
    parser = Parser(prog="export-hf", description="Write a run's model as a folder that transformers loads.")
    parser.add_argument("run", type=Path, help="a run folder, or a file of weights")
    parser.add_argument("folder", type=Path, help="the folder to write, which must be new or empty")
    args = parser.parse_args()
    saved = SavedModel.open(args.run)
    target = args.folder.expanduser().resolve()
    form = export(saved, target, owns_process=True)
    if not saved.is_final:
        print(f"note: these are not a run's final weights, but {saved.path}")
    print(f"wrote {target}, as {form.description}")
    if saved.is_chat_model:  # the calculator is code of the folder's own
        print(f'talk to it with: pipeline("text-generation", {json.dumps(str(target))}, trust_remote_code=True)')
    else:
        trust = ", trust_remote_code=True" if form.code else ""
        print(f"load it with: AutoModelForCausalLM.from_pretrained({json.dumps(str(target))}{trust})")


def main() -> None:
    try:
        export_as_asked()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
