"""The `hlow` command."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

import hlow
from hlow.cli import cache, check, explain, export, output, profile, run
from hlow.cli.progress import progress_shown
from hlow.errors import HlowError

_EXAMPLES = """Examples:

\b
  hlow check train.py -- --steps 10
  hlow run model.mlir x.npy weights.safetensors -o results.npz
  hlow run dump.hlo --random 0 --device interpreter
  hlow check model.mlir
  hlow profile model.mlir --html model.html
"""

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_EXAMPLES,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"hlow {hlow.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Compile and run XLA programs: HLO, StableHLO and JAX exports."""


app.command(epilog=run.EXAMPLES)(run.run)
app.command(epilog=check.EXAMPLES)(check.check)
app.command(epilog=explain.EXAMPLES)(explain.explain)
app.command(epilog=profile.EXAMPLES)(profile.profile)
app.command(epilog=export.EXAMPLES)(export.export)
app.add_typer(cache.app, name="cache")


@app.command()
def devices() -> None:
    """List the devices that this machine has."""
    for device in hlow.devices():
        print(device)


def main(arguments: list[str] | None = None) -> None:
    try:
        with output.streams_ready(), progress_shown():
            app(arguments, prog_name="hlow")
    except HlowError as error:
        output.show_error(error)
    except MemoryError:
        output.show_error(HlowError("out of memory"))
    except BrokenPipeError:
        pass  # its reader, such as `head`, has seen enough
    except OSError as error:
        output.show_error(HlowError(str(error)))
    sys.exit(1)
