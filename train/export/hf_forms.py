"""The three forms that a model can take for transformers. Each gives a config, tensors, and any code that it needs."""

from __future__ import annotations

import ast
import importlib.util
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import train_gpt as gpt
from saved_model import trainer_globals
from torch import Tensor

MODELING = Path(__file__).absolute().with_name("hf")


class Unfit(Exception):
    """A form cannot hold this model. The message says why."""


@dataclass(frozen=True)
class Form:
    description: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    code: dict[str, str] = field(default_factory=dict)  # each file's name and text


def own_classes(module: str, prefix: str) -> dict[str, Any]:
    """What config.json says of a model whose code lies beside it."""
    model = f"{prefix}ForCausalLM"
    auto_map = {"AutoConfig": f"{module}.{prefix}Config", "AutoModelForCausalLM": f"{module}.{model}"}
    return {"architectures": [model], "auto_map": auto_map}


def shipped_twin(model: gpt.GPT) -> tuple[gpt.Config, dict[str, Tensor]]:
    """The settings as this release's trainer has them, and the weights that predict, with IHA folded in."""
    known = gpt.Config.__dataclass_fields__
    cfg = gpt.Config(**{name: value for name, value in asdict(model.cfg).items() if name in known})
    weights = gpt.named_state(model)
    if strangers := [name for name in weights if not gpt.is_recipes_own(name)]:
        raise Unfit(f"it has no place for {strangers[0]}")
    only_trained = ("mtp_map", f"blocks.{cfg.n_layer}.")
    weights = {name: x.detach() for name, x in weights.items() if not name.startswith(only_trained)}
    for name in [name for name in weights if ".mix_" in name]:
        mixed = name.replace("mix_", "w")
        weights[mixed] = (weights.pop(name) @ weights[mixed].view(cfg.n_head, -1)).view_as(weights[mixed])
    for name in ("embedding", "head"):
        weights[name] = weights[name][: model.vocab]
    return cfg, weights


def renamed(weights: dict[str, Tensor], names: dict[str, str], layers: str) -> dict[str, Tensor]:
    """`names` has a whole name, or the role of a block's parameter."""
    tensors = {}
    for name, x in weights.items():
        in_block = re.fullmatch(r"blocks\.(\d+)\.(\w+)", name)
        key = in_block[2] if in_block else name
        if key not in names:
            raise Unfit(f"it has no place for {name}")
        tensors[f"{layers}.{in_block[1]}.{names[key]}" if in_block else names[key]] = x
    return tensors


PROJECTIONS = {f"w{letter}": f"self_attn.{letter}_proj.weight" for letter in "qkvo"}


def native_nanochat(model: gpt.GPT) -> Form:
    cfg, weights = shipped_twin(model)
    phase = model.phase
    runs_once = gpt.count_passes(cfg, phase.reuse) == 1 and len(gpt.layer_order(cfg, phase.reuse)) == cfg.n_layer
    if cfg.half_rotary or cfg.key_shift or cfg.doc_attention or cfg.windows != [[0, 1, 1]] or not runs_once:
        raise Unfit("its attention is not nanochat's")
    names = {"embedding": "model.embed_tokens.weight", "head": "lm_head.weight"}
    names |= PROJECTIONS | {"w1": "mlp.fc1.weight", "w3": "mlp.fc2.weight"}
    config = {
        "model_type": "nanochat",
        "architectures": ["NanoChatForCausalLM"],
        "vocab_size": model.vocab,
        "hidden_size": cfg.n_embd,
        "intermediate_size": cfg.hidden,
        "num_hidden_layers": cfg.n_layer,
        "num_attention_heads": cfg.n_head,
        "num_key_value_heads": cfg.n_head,
        "max_position_embeddings": cfg.seq_len,
        "hidden_act": "relu2",
        "rms_norm_eps": gpt.NORM_EPSILON,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "final_logit_softcapping": float(cfg.logit_cap),
    }
    return Form("transformers' own NanoChatForCausalLM", config, renamed(weights, names, "model.layers"))


def slowrun(model: gpt.GPT) -> Form:
    cfg, weights = shipped_twin(model)
    phase = model.phase
    short, long = gpt.window_sizes(cfg, phase.stage)
    speeds, gain = gpt.rotary_speeds(cfg, phase.stage)
    layers = []
    for index in range(cfg.n_layer):
        is_long = gpt.is_long(cfg, index)
        parts = {
            role: f"blocks.{index}.{role}" in weights for role in ("skip", "blend", "value_map", "xsa", "head_gate")
        }
        layers.append({"window": long if is_long else short, "key_shift": cfg.key_shift and is_long, **parts})

    names = {"embedding": "embed_tokens.weight", "head": "lm_head.weight"} | PROJECTIONS
    names |= {"skip": "skip", "keep": "keep", "blend": "blend", "xsa": "self_attn.xsa"}
    names |= {role: f"self_attn.{role}.weight" for role in ("value_map", "value_gate", "head_gate")}
    names |= {"w1": "mlp.up_proj.weight", "w3": "mlp.down_proj.weight"}
    if cfg.mlp == "swiglu":
        names |= {"w1": "mlp.gate_proj.weight", "w2": "mlp.up_proj.weight"}
    if cfg.copy_pointer:
        weights["pointer.spare_row"] = weights["pointer.spare_row"][None]
        names |= {"pointer.wq": "pointer.q_proj.weight", "pointer.wk": "pointer.k_proj.weight"}
        names |= {"pointer.spare_row": "pointer.spare_row.weight"}
        names |= {name: name for name in ("pointer.gain", "pointer.sink")}
    config = own_classes("modeling_slowrun", "Slowrun") | {
        "model_type": "slowrun",
        "vocab_size": model.vocab,
        "hidden_size": cfg.n_embd,
        "intermediate_size": cfg.hidden,
        "num_attention_heads": cfg.n_head,
        "max_position_embeddings": cfg.seq_len,
        "mlp": cfg.mlp,
        "layers": layers,
        "layer_order": gpt.layer_order(cfg, phase.reuse),
        "passes": gpt.count_passes(cfg, phase.reuse),
        "rotary_speeds": speeds.tolist(),
        "attention_gain": gain,
        "logit_cap": cfg.logit_cap,
        "doc_attention": cfg.doc_attention,
        "copy_pointer": cfg.copy_pointer,
    }
    code = {"modeling_slowrun.py": (MODELING / "modeling_slowrun.py").read_text()}
    return Form("SlowrunForCausalLM, in modeling_slowrun.py", config, renamed(weights, names, "layers"), code)


# An edited model takes its own code along: the statements of its trainer that the model needs, and no others.


def names_used(node: ast.AST, with_annotations: bool) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    for name, value in ast.iter_fields(node):
        if with_annotations or name not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from names_used(child, with_annotations)


def names_set(node: ast.AST) -> Iterator[str]:
    """The globals that a statement at the top level defines, or changes a part of."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Import | ast.ImportFrom):
        yield from ((alias.asname or alias.name).partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        if isinstance(node, ast.Name):
            yield node.id
    elif not isinstance(node, ast.expr) or isinstance(node, ast.Tuple):
        for child in ast.iter_child_nodes(node):
            yield from names_set(child)


def needed_statements(tree: ast.Module) -> list[ast.stmt]:
    statements = [node for node in tree.body if not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test))]
    futures = [node for node in statements if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    defines = {node: set(names_set(node)) for node in statements}
    wanted = {"GPT", "Config", "Kernels", "Phase", "annotations"}
    taken: set[ast.stmt] = set()
    while more := [node for node in statements if node not in taken and defines[node] & wanted]:
        for node in more:
            taken.add(node)
            wanted.update(names_used(node, with_annotations=not futures))
    return [node for node in statements if node in taken]


def refuse_local_imports(statements: list[ast.stmt], trainer: Path) -> None:
    """The folder must load where neither the user's project nor this one is."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        modules = []
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [node.module or "."]
        for top in {module.partition(".")[0] for module in modules} - set(sys.stdlib_module_names):
            spec = importlib.util.find_spec(top) if top else None
            places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
            if not any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places if place):
                raise Unfit(f"its code imports {top}, which is no installed package: move what it needs into {trainer}")


def model_code(trainer: Path) -> str:
    source = trainer.read_text("utf-8-sig")
    lines = source.split("\n")
    statements = needed_statements(ast.parse(source))
    refuse_local_imports(statements, Path(trainer.name))
    pieces = [
        '"""The model of an edited train_gpt.py from slowrun-playbook: those parts of that file that it needs."""\n'
    ]
    for node in statements:
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        text = "\n".join(lines[first - 1 : node.end_lineno])
        pieces.append(text if isinstance(node, ast.Import | ast.ImportFrom) else f"\n\n{text}")
    return "\n".join(pieces) + "\n"


def edited(model: gpt.GPT) -> Form:
    trainer = Path(trainer_globals(model)["load_model"].__code__.co_filename)
    fixed = {name for name, setting in type(model.cfg).__dataclass_fields__.items() if not gpt.is_free(setting)}
    config = own_classes("modeling_edited", "Edited") | {
        "model_type": "slowrun_edited",
        "vocab_size": model.vocab,
        "settings": {name: value for name, value in asdict(model.cfg).items() if name in fixed},
        "phase": {"stage": model.phase.stage, "reuse": model.phase.reuse},
        "use_cache": False,
    }
    state = model.state_dict() | dict(model.named_buffers())
    tensors = {f"gpt.{name}": x.detach().clone() for name, x in state.items()}  # safetensors refuses tied ones
    code = {"modeling_edited.py": (MODELING / "modeling_edited.py").read_text(), "own_model.py": model_code(trainer)}
    return Form("the edited trainer's own code, in own_model.py, with no KV cache", config, tensors, code)


FORMS = (native_nanochat, slowrun, edited)  # the first that gives the model's logits is taken
