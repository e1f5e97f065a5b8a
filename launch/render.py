"""Rendering: a pure function of the plan. Every value passes through a filter that keeps it text."""

from __future__ import annotations

import functools
import json
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import UserError
from .formatting import toml_value
from .paths import ROOT

if TYPE_CHECKING:  # it is imported when a job is rendered: `help` and `status` run on a Python without it
    import jinja2


def shell_word(value: Any, folder: Path) -> str:
    """One shell word. Paths in the run folder are written from $JOB_DIR, which a host may have elsewhere."""
    text = str(value)
    named = re.match(r"--[\w-]+=(?=.)", text, re.ASCII)
    flag = named[0] if named else ""  # it needs no quotes, and reads better without
    text = text.removeprefix(flag)
    if text == str(folder):
        return f'{flag}"$JOB_DIR"'
    if text.startswith(f"{folder}/"):
        return f'{flag}"$JOB_DIR"{shlex.quote(text.removeprefix(str(folder)))}'
    return flag + shlex.quote(text)


def yaml_block(value: Any) -> str:
    import yaml

    plain = json.loads(json.dumps(value, default=str))  # a copy without shared parts, which YAML would write as aliases
    return yaml.safe_dump(plain, sort_keys=False, width=1000).strip()


@functools.cache
def templates() -> jinja2.Environment:
    import jinja2

    @jinja2.pass_context
    def word(context: jinja2.runtime.Context, value: Any) -> str:
        return shell_word(value, context["plan"].folder)

    @jinja2.pass_context
    def words(context: jinja2.runtime.Context, values: list[Any]) -> str:
        return " ".join(word(context, value) for value in values)

    engine = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT / "slurm/templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        autoescape=jinja2.select_autoescape(["html.j2"]),
    )
    engine.filters.update(
        word=word,
        words=words,
        literal=lambda value: shlex.quote(str(value)),
        json=json.dumps,
        toml=toml_value,
        yaml=yaml_block,
    )
    return engine


def render(template: str, **values: Any) -> str:
    import jinja2

    try:
        return templates().get_template(template).render(**values)
    except jinja2.TemplateError as error:
        raise UserError(f"slurm/templates/{template} cannot be rendered ({error}): fix it") from None
