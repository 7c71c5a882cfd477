"""Write a chat out as the text that a model was trained on, through the model's own template."""

import json
import re
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from calib.core.errors import CalibError
from calib.io.readers import files, limits

Conversation = list[dict[str, Any]]
"""Messages, each with a "role" and as a rule a "content"."""

FILES = ("chat_template.jinja", "chat_template.json")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_DAY = date(2025, 1, 1)
"""For templates that state today's date, so that the same data gives the same samples on any day."""


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of messages, in OpenAI's form or ShareGPT's."""
    if not isinstance(value, list) or not value or not all(isinstance(each, dict) for each in value):
        return False
    has_roles = all("role" in each for each in value) and any("content" in each for each in value)
    return has_roles or all("from" in each and "value" in each for each in value)


def conversation(messages: list[dict[str, Any]]) -> Conversation:
    """Messages in OpenAI's form, which templates take."""
    return [
        each
        if "role" in each
        else {"role": _SHAREGPT_ROLES.get(str(each["from"]), each["from"]), "content": each["value"]}
        for each in messages
    ]


class ChatTemplate:
    """The template in a tokenizer's folder. It came with the model, so it runs in Jinja's sandbox."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder, self._settings = folder, settings
        self.files = [path for name in FILES if (path := folder / name).exists()]
        self._template: Any = None

    def render(self, messages: Conversation, where: str) -> str:
        """A chat's text, with its special tokens. One that awaits an answer ends with the prompt for it."""
        self._template = self._template or self._compile(where)
        named = {key: value for key, value in self._settings.items() if key.endswith("_token")}
        tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        awaits = messages[-1]["role"] != "assistant"
        parts, size = [], 0
        try:
            for part in self._template.generate(tokens, messages=messages, tools=None, add_generation_prompt=awaits):
                parts.append(part)
                size += len(part)
                limits.check(f"{where}, in the chat template,", size, limits.LINE_CHARACTERS, "characters or more")
        except CalibError:
            raise
        except Exception as error:
            raise CalibError(f"{where} does not suit the chat template in {self._folder}: {error}") from error
        return "".join(parts)

    def _compile(self, where: str) -> Any:
        source = self._source()
        if not source:
            raise CalibError(
                f"{where} is a chat, but {self._folder} has no chat_template.jinja, and no chat_template in a "
                "tokenizer_config.json. Give the tokenizer of a chat model, or name a text with --field"
            )
        # These are the settings and helpers that transformers gives to templates.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **form: json.dumps(value, **{"ensure_ascii": False} | form)
        jinja.globals.update(raise_exception=_refuse, strftime_now=_DAY.strftime)
        with files.reading(f"the chat template in {self._folder}", "a Jinja template"):
            # A generation block only marks the assistant's words for training.
            source = re.sub(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})", r"\1with\2", source)
            return jinja.from_string(source)

    def _source(self) -> Any:
        if self.files and self.files[0].suffix == ".jinja":
            with files.open_text(self.files[0]) as file:
                return file.read(limits.LINE_CHARACTERS)
        source = (files.config(self.files[0]) if self.files else self._settings).get("chat_template")
        if isinstance(source, list):
            named = (each for each in source if isinstance(each, dict) and each.get("name") == "default")
            return next(named, {}).get("template")
        return source


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
