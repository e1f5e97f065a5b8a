"""Rendering: a pure function of the plan. Every value passes through a filter that keeps it text."""

from __future__ import annotations

import json
import re
import shlex
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import UserError
from .formatting import toml_value
from .paths import ROOT, config_folder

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


def templates() -> jinja2.Environment:
    import jinja2

    @jinja2.pass_context
    def word(context: jinja2.runtime.Context, value: Any) -> str:
        return shell_word(value, context["plan"].folder)

    @jinja2.pass_context
    def words(context: jinja2.runtime.Context, values: list[Any]) -> str:
        return " ".join(word(context, value) for value in values)

    # The user's own come first. One of them can extend the template that it replaces, as "shipped/NAME".
    own = jinja2.FileSystemLoader(config_folder() / "templates", encoding="utf-8-sig")
    shipped = jinja2.FileSystemLoader(ROOT / "slurm/templates")
    engine = jinja2.Environment(
        loader=jinja2.ChoiceLoader([own, shipped, jinja2.PrefixLoader({"shipped": shipped})]),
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


def place_of(error: Exception, template: str) -> str:
    """The template and line at which an error arose."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(".j2")]
    return f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else template


def render(template: str, **values: Any) -> str:
    import jinja2

    try:
        text = templates().get_template(template).render(**values)
    except RecursionError:
        raise UserError(f'a template for {template} extends itself: write {{% extends "shipped/NAME" %}}') from None
    except jinja2.TemplateNotFound as error:
        raise UserError(f"{place_of(error, template)}: there is no template {error.name}") from None
    except (jinja2.TemplateError, UnicodeDecodeError, TypeError) as error:
        raise UserError(f"{place_of(error, template)} cannot be rendered: {error}") from None
    if not text.strip():
        raise UserError(
            f"{template} renders as nothing: fix or remove the empty one in {config_folder() / 'templates'}"
        )
    return text
