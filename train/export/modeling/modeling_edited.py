"""A GPT from an edited trainer of slowrun-playbook, for transformers. own_model.py is that trainer's own model code.

Such code may let tokens meet in any way, so no keys and values are kept: `generate` takes a whole pass for each token.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .own_model import GPT, Config, Kernels, Phase


class EditedConfig(PretrainedConfig):
    """`settings` are the trainer's, and `phase` has the windows and the layer reuse that the weights ended with."""

    model_type = "slowrun_edited"

    def __init__(self, **values: Any) -> None:
        self.settings = values.pop("settings", {})
        self.phase = values.pop("phase", {})
        self.vocab_size = values.pop("vocab_size", 257)
        self.max_position_embeddings = self.settings.get("seq_len", 32)
        self.num_hidden_layers = self.settings.get("n_layer", 1)
        super().__init__(**{"tie_word_embeddings": False, **values})


class EditedForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = EditedConfig

    def __init__(self, config: EditedConfig) -> None:
        super().__init__(config)
        cfg = Config(**config.settings)
        with torch.random.fork_rng([]):
            torch.manual_seed(cfg.seed)  # for what is drawn but not saved
            self.gpt = GPT(cfg, config.vocab_size, Kernels(), torch.device("cpu"))
        self.gpt.bos = config.bos_token_id
        for module in self.gpt.modules():  # transformers leaves a buffer that is not saved uninitialised
            module._non_persistent_buffers_set.clear()
        self.post_init()

    def _init_weights(self, module: Any) -> None:
        """The trainer's code has done that."""

    def logits_of(self, tokens: Tensor) -> Tensor:
        gpt = self.gpt
        if gpt.device != tokens.device:
            gpt.device = tokens.device
            gpt.stages.clear()
        phase = Phase(**self.config.phase)
        if hasattr(gpt, "logits_from"):
            return gpt.logits_from(gpt(tokens, phase), tokens)
        # The first release's trainer has no such method, and takes only rows of its full length.
        length = tokens.size(1)
        h = gpt(F.pad(tokens, (0, gpt.cfg.seq_len - length)), phase)[:, :length]
        z = F.linear(h, gpt.head.to(h.dtype))[..., : gpt.vocab]
        return gpt.cfg.logit_cap * torch.tanh(z / gpt.cfg.logit_cap)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **unused: Any
    ) -> CausalLMOutputWithPast:
        context = self.config.max_position_embeddings
        if input_ids.size(1) > context:
            raise ValueError(f"this model takes at most {context} tokens, not {input_ids.size(1)}")
        if attention_mask is None:
            logits = self.logits_of(input_ids)
        else:  # each row's padding moves to its end, where no real token sees it
            order = (attention_mask == 0).int().argsort(dim=1, stable=True)
            logits = self.logits_of(input_ids.gather(1, order)).take_along_dim(order.argsort(1)[..., None], dim=1)
        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **unused: Any
    ) -> dict[str, Any]:
        """Always the whole text, or as much of its end as the context holds."""
        end = slice(-self.config.max_position_embeddings, None)
        mask = None if attention_mask is None else attention_mask[:, end]
        return {"input_ids": input_ids[:, end], "attention_mask": mask}
