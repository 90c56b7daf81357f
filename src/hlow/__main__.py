"""The `hlow` command, and `python -m hlow`."""

import sys

from hlow.errors import UnsupportedError


def main() -> None:
    try:
        from hlow.cli.main import main as run_command
    except UnsupportedError as error:  # on a system that hlow cannot run on
        sys.exit(f"error: {error}")
    run_command()


if __name__ == "__main__":
    main()
