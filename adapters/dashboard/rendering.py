"""The Jinja environment. It escapes every value, so users' names stay text."""

from typing import Any
from urllib.parse import urlencode

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from armful.adapters.dashboard import formatting
from armful.adapters.operations.device_records import get_hosted_arms

_environment = Environment(
    loader=PackageLoader("armful.adapters.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters |= {
    "count": formatting.format_count,
    "amount": formatting.format_amount,
    "share": formatting.format_share,
    "loss": formatting.format_loss,
    "duration": formatting.format_duration,
    "age": formatting.format_age,
    "iso_time": formatting.format_iso_time,
    "setting": formatting.format_setting,
    "python_literal": repr,
    "hosted_arms": get_hosted_arms,
}


def render_template(name: str, status_code: int = 200, /, **values: Any) -> HTMLResponse:
    """Return the template `name`, rendered with `values`."""
    html = _environment.get_template(name).render(values)
    return HTMLResponse(html.encode(errors="replace"), status_code)


def build_url(path: str, /, **parameters: object) -> str:
    """Return a relative URL, which also works under a proxy's prefix. Omits None and ""."""
    query = urlencode({name: each for name, each in parameters.items() if each not in (None, "")})
    return f"./{path}?{query}" if query else f"./{path}"
