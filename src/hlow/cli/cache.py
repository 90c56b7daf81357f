"""`hlow cache`."""

import typer

from hlow.errors import ArgumentError
from hlow.system import store

app = typer.Typer(no_args_is_help=True, help="Look at the disk cache, or empty it.")


@app.command()
def info() -> None:
    """Show where it is, and how full."""
    sizes, limit = list(map(store.bytes_in, store.files().values())), store.limit()
    print(f"folder: {store.folder()}\nentries: {len(sizes)}\nsize: {sum(sizes) / 2**20:.1f} of {limit >> 20} MB")


@app.command()
def clear() -> None:
    """Remove every entry."""
    try:
        print(f"entries removed: {store.clear()}")
    except OSError as error:
        raise ArgumentError(f"cannot clear {store.folder()}: {error.strerror}") from None
