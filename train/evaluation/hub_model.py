"""MODEL=hf:NAME: a causal language model in transformers' format, from the hub or a folder, as a baseline."""

from __future__ import annotations

import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from evaluation.scoring import Batch
from harness.codec import Codec
from harness.cpu_products import fast_products
from harness.errors import UserError, first_line, writing_in
from harness.kernels import DTYPES

FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.py"]  # never weights that would have to be unpickled
# Tokens meet only in attention, which goes by the mask and the positions that it is given. So prompts can share a row.
PLAIN_ATTENTION = ("gpt2", "gpt_neox", "llama", "nanochat", "olmo2", "qwen2", "qwen3")
DERIVED_BUFFERS = r".*\.((attn|attention)\.(masked_)?bias|causal_mask|inv_freq)"  # which older versions saved too


def library() -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise UserError("this needs transformers, which is an extra: EXTRAS=hf bash setup_env.sh") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def find(name: str, fetch: bool = True) -> Path | None:
    """The model's folder: the given one, or one in the hub's cache. None if it would have to be fetched."""
    if os.path.isdir(os.path.expanduser(name)):
        return Path(name).expanduser().absolute()
    if not name or name.startswith(("/", ".", "~")):
        raise UserError(f"hf:{name} is no folder: give one, or a name on the hub such as hf:openai-community/gpt2")
    from huggingface_hub import constants, snapshot_download

    try:
        with writing_in(constants.HF_HUB_CACHE, "free some space there, or give CACHE_DIR another folder"):
            found = snapshot_download(name, allow_patterns=FILES, ignore_patterns=["*/*"], local_files_only=not fetch)
        return Path(found)
    except UserError:
        raise
    except Exception as error:  # the hub's client has many kinds
        if not fetch:
            return None
        raise UserError(
            f"hf:{name} cannot be fetched ({first_line(error)}): check the name, set HF_TOKEN if the model is gated, "
            "and submit where there is internet"
        ) from None


def refuse_unreadable(weights: Path) -> None:
    try:
        with safe_open(weights, "pt"):
            pass
    except SafetensorError:
        raise UserError(f"{weights} is cut short, or is only a pointer of Git LFS: fetch or copy it again") from None


class HubFolder:
    """All but the weights, so this is quick on a login node."""

    def __init__(self, path: Path, trust_remote_code: bool) -> None:
        transformers = library()
        self.path = path
        self.options = {"trust_remote_code": trust_remote_code, "local_files_only": True}
        if not any(path.glob("*.safetensors")):
            raise UserError(
                f"{path} has no weights as safetensors, and no others are read. If you trust the model, load it in "
                "transformers, write it and its tokenizer with save_pretrained(DIR), and give MODEL=hf:DIR"
            )
        for weights in sorted(path.glob("*.safetensors")):
            refuse_unreadable(weights)
        try:
            self.config = transformers.AutoConfig.from_pretrained(path, **self.options).get_text_config()
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(path, **self.options)
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise UserError(f"{path} runs code of its own: if you trust it, add --trust-remote-code") from None
            raise UserError(f"transformers cannot read {path} ({first_line(error)}): give a model's folder") from None

        self.context: int = getattr(self.config, "max_position_embeddings", None) or 2048
        self.vocab: int = self.config.vocab_size
        self.bos: int = self.tokenizer.bos_token_id
        if self.bos is None:
            self.bos = self.tokenizer.eos_token_id
        has_own_class = "AutoModelForCausalLM" in getattr(self.config, "auto_map", {})
        is_causal = has_own_class or type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        is_masked = any(name.endswith("ForMaskedLM") for name in self.config.architectures or ())
        if self.bos is None or is_masked or not is_causal or getattr(self.config, "is_encoder_decoder", False):
            raise UserError(f"{path} is no causal language model with a token that starts a text: give one like GPT-2")
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # transformers makes one up, with no vocabulary
            raise UserError(f"{path} has no tokenizer: write it there with tokenizer.save_pretrained(DIR)")
        unknown = [name for name in self.config.architectures or () if not hasattr(transformers, name)]
        if unknown and not (has_own_class and trust_remote_code):
            raise UserError(
                f"{path} holds a {unknown[0]}, and transformers would run its own {self.config.model_type} instead: "
                "save it with its code, and add --trust-remote-code; or correct `architectures` in its config.json"
            )

    def row_start(self) -> int | None:
        """Models such as Gemma and Llama have only ever seen rows that start with the BOS, as their tokenizers add it.

        The kinds that we export add one too, but are scored as their runs are.
        """
        adds_bos = self.tokenizer.encode("a")[:1] == [self.bos]
        is_our_kind = self.config.model_type in ("slowrun", "slowrun_edited", "nanochat")
        return self.bos if adds_bos and not is_our_kind else None

    def longest_row(self) -> int:
        return self.context if self.row_start() is None else self.context - 1

    def codec(self) -> Codec:
        def encode(text: str) -> list[int]:
            return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

        def decode(ids: list[int]) -> str:
            return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

        return Codec(encode, decode)

    def load(self, device: torch.device, precision: str) -> HubScorer:
        model, found = library().AutoModelForCausalLM.from_pretrained(
            self.path, dtype=DTYPES[precision], use_safetensors=True, output_loading_info=True, **self.options
        )
        if found["missing_keys"]:  # transformers would leave them random
            raise UserError(f"the weights in {self.path} lack {min(found['missing_keys'])}: give a whole model")
        if unused := [name for name in found["unexpected_keys"] if not re.fullmatch(DERIVED_BUFFERS, name)]:
            raise UserError(
                f"{type(model).__name__} has no use for {min(unused)} in {self.path}, so another model would be "
                "scored: give its own code with --trust-remote-code, or save it again without such weights"
            )
        return HubScorer(model.to(device).eval(), self.context, self.row_start())


class HubScorer:
    def __init__(self, model: Any, context: int, row_start: int | None = None) -> None:
        self.model = model
        self.row_start = row_start
        self.context = context
        self.longest_prompt = context  # nanochat cuts prompts for a model from the hub
        self.vocab: int = model.config.get_text_config().vocab_size
        self.device: torch.device = model.device
        has_windows = getattr(model.config, "sliding_window", None)  # a given mask would take their place
        self.overlap: int | None = 0 if model.config.model_type in PLAIN_ATTENTION and not has_windows else None

    def taking(self, length: int) -> HubScorer:
        return self

    def logits(self, batch: Batch) -> Tensor:
        places = batch.places[batch.wanted]
        inputs = {"input_ids": batch.tokens}
        if batch.has_branches:
            hidden = ~batch.allowed()[:, None]
            bias = torch.zeros_like(hidden, dtype=self.model.dtype)
            inputs["attention_mask"] = bias.masked_fill(hidden, torch.finfo(bias.dtype).min)
            inputs["position_ids"] = batch.positions
        if self.overlap is None:
            return self.model(**inputs, use_cache=False).logits.flatten(0, 1)[places]

        def only_wanted(_: Any, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0].flatten(0, 1)[places][None]

        # The head gets only the states that are scored, and whatever the model does after it still happens.
        with self.model.get_output_embeddings().register_forward_pre_hook(only_wanted):
            return self.model(**inputs, use_cache=False).logits[0]

    @torch.inference_mode()
    def token_losses(self, rows: Tensor) -> Tensor:
        """[B, T + 1] to [B, T]. A row at a time, as its logits are held whole."""
        losses = []
        for row in rows:
            inputs = row[:-1]
            targets = row[1:]
            if self.row_start is not None and row[0] != self.row_start:
                inputs = F.pad(inputs, (1, 0), value=self.row_start)
            with fast_products(self.device):
                logits = self.model(input_ids=inputs[None], use_cache=False).logits[0, -len(targets) :]
            losses.append(F.cross_entropy(logits.float(), targets, reduction="none"))
        return torch.stack(losses)
