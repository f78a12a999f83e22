"""Rendering the HTML templates in data/. Every value is escaped unless a template marks it safe."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from armful.adapters.common.terminal import escape_control_characters

_ENVIRONMENT = Environment(
    loader=PackageLoader("armful.adapters.experiments", "data"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_ENVIRONMENT.filters["printable"] = escape_control_characters


def render_template(name: str, /, **values: Any) -> str:
    return _ENVIRONMENT.get_template(name).render(values)
