"""The command line. Commands import torch only once they run, so that --help is quick."""

import atexit
import gc
import os
import sys
import warnings

import typer

from shiftguard.cli import calibrate, check, compare, demo, export, fit, serve, stress, update
from shiftguard.errors import ShiftguardError

app = typer.Typer(
    help="Flag unknown inputs and adapt to shifted ones, with the model you already have.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # importing Rich would double the time of --help
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    fit.fit,
    check.check,
    update.update,
    calibrate.calibrate,
    compare.compare,
    stress.stress,
    export.export,
    serve.serve,
):
    app.command()(command)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    # The libraries make a million lasting objects, which would be walked again and again.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="shiftguard")
    except ShiftguardError as error:
        sys.exit(f"Error: {error}")
