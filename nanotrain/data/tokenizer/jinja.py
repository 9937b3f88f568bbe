"""Renders a chat template in a sandbox, with the settings and helpers that transformers gives it."""

import datetime
import functools
import json
import re
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from nanotrain.common import UserError

_THINKING = re.compile(r"\A\{%- set enable_thinking = (\w+) %\}\n")
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class _Generation(ext.Extension):
    """Accepts {% generation %} blocks, and prints the variable `generation_start`, if there is one, before each."""

    tags = {"generation"}  # noqa: RUF012 (declared by Jinja)

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([nodes.Output([nodes.Name("generation_start", "load")]), *body], lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def system_prefix(system: str | None) -> str:
    """Lines for the top of a template, which give this system message to a conversation that has none."""
    if not system:
        return ""
    message = f"{{'role': 'system', 'content': {json.dumps(system, ensure_ascii=False)}}}"
    return (
        "{%- if messages[0]['role'] != 'system' %}\n"
        f"    {{%- set messages = [{message}] + messages %}}\n"
        "{%- endif %}\n"
    )


def fixed_thinking(source: str) -> bool | None:
    return found[1] == "true" if (found := _THINKING.match(source)) else None


def with_thinking(source: str, is_on: bool) -> str:
    """The template with its switch fixed, whatever the program that renders it passes."""
    return f"{{%- set enable_thinking = {str(is_on).lower()} %}}\n" + _THINKING.sub("", source)


def with_date(source: str, today: datetime.date) -> str:
    """The template as it renders on that day."""
    return _DATE.sub(lambda call: json.dumps(today.strftime(call[2])), source)


_ENVIRONMENT = sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_code_of = functools.lru_cache(16)(_ENVIRONMENT.compile)


def compile_template(source: str, origin: str, today: datetime.date) -> jinja2.Template:
    """`today` is fixed by the caller: some templates print the date, and a resumed run must get the same tokens."""
    helpers = _ENVIRONMENT.make_globals({"raise_exception": _raise_exception, "strftime_now": today.strftime})
    try:
        return jinja2.Template.from_code(_ENVIRONMENT, _code_of(source), helpers)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{origin}, line {error.lineno}: not a valid Jinja template ({error.message}).") from None
