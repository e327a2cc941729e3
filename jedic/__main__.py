"""Start the `jedic` command in a process of its own."""

import atexit
import gc
import sys

_INTERRUPTED = 130  # as Typer exits once it is running


def main() -> None:
    # Imports make many objects and free none. Walking them, then and at exit, is a tenth of a
    # short command's time.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    try:
        from jedic import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


if __name__ == "__main__":
    main()
