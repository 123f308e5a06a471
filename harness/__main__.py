"""The entry point. It makes the standard streams usable, and catches a Ctrl-C that comes while the code loads."""

import os
import sys


def _prepare_streams() -> None:
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # A socket would otherwise get the closed descriptor's number, and the event loop aborts on that.
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))
        if number:  # JSON and CSV are UTF-8, whatever the locale
            getattr(sys, name).reconfigure(encoding="utf-8", errors="backslashreplace")


def main() -> None:
    try:
        _prepare_streams()
        from roofcal.harness import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
