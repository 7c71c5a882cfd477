"""Share options between verbs."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

Group = Callable[..., dict[str, Any]]
"""A function whose parameters are Typer options, and which gives them as keywords for the Python API."""


def including(*groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the groups' options to a verb, which receives their keywords through its own `**`."""

    def decorate(verb: Callable[..., None]) -> Callable[..., None]:
        own = [p for p in inspect.signature(verb).parameters.values() if p.kind != p.VAR_KEYWORD]
        shared = {group: inspect.signature(group).parameters for group in groups}

        @wraps(verb)
        def command(**arguments: Any) -> None:
            keywords: dict[str, Any] = {}
            for group, names in shared.items():
                keywords |= group(**{name: arguments.pop(name) for name in names})
            verb(**arguments, **keywords)

        added = [parameter for parameters in shared.values() for parameter in parameters.values()]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *added)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
