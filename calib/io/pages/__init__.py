"""HTML, from the templates in the folder beside this file. Whatever they are given is escaped, so names stay text."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from calib.core.findings import NOTHING


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.5g}"


_environment = Environment(
    loader=PackageLoader(__name__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters["number"] = _number
_environment.globals["nothing"] = NOTHING
_environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}


def render(template: str, **values: Any) -> str:
    """Fill in a template."""
    return _environment.get_template(template).render(values)
