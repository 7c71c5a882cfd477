"""The command's verbs, and how errors end it."""

import atexit
import gc
import io
import sys
import warnings
from importlib import import_module
from typing import Annotated

import typer

from calib.core.errors import CalibError
from calib.io import interrupts
from calib_cli import terminal

VERBS = ("record", "show", "quantize", "compare", "export", "report", "diff", "merge", "plan")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for verb in VERBS:
    command = getattr(import_module(f"calib_cli.verbs.{verb}"), verb)
    app.command(verb, short_help=command.__doc__.partition("\n")[0])(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        terminal.say(f"calib {version('onnx-calib')}")
        raise typer.Exit


@app.callback()
def _calib(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Calibrate ONNX models for quantization: record statistics once, then show, export or quantize from them."""


def run() -> None:
    """Run the command. Bad input ends it with one message and status 1."""
    # Searching for garbage among the libraries' objects, at import and at exit, took a fifth of a short command.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    warnings.showwarning = lambda message, *_, **__: terminal.note(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with interrupts.unwinding():
            app()
    except (CalibError, OSError) as error:
        terminal.note(*f"error: {error}".split("\n"))
        sys.exit(1)
