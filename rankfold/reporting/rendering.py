"""The templates, and the escaping that keeps every value in them text."""

import re
from functools import cache
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from markupsafe import Markup, escape

from rankfold.config.units import show_bytes, show_seconds
from rankfold.errors import plain


def _code_spans(text: str) -> Markup:
    return Markup(re.sub("`(.*?)`", r"<code>\1</code>", str(escape(text))))


def _markdown_text(text: str) -> str:
    """Character references, which no dialect of Markdown reads as markup."""
    markup = r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)"
    return re.sub(markup, lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def _fenced(code: str, language: str) -> str:
    fence = max(["``", *re.findall("`+", code)], key=len) + "`"
    return f"{fence}{language}\n{code.strip()}\n{fence}"


def _yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=200)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("rankfold.reporting"),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "bytes": show_bytes,
        "seconds": show_seconds,
        "code_spans": _code_spans,
        "text": _markdown_text,
        "fenced": _fenced,
        "yaml": _yaml,
    }
    return environment


def render(template: str, **values: Any) -> bytes:
    return plain(_environment().get_template(template).render(values)).encode()
