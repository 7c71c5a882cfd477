"""The command's entry point. It imports nothing slow, so that it is running by the time that Ctrl-C can come."""

import signal
import sys


def main() -> None:
    """Run the command. A signal ends it with no traceback, and the shell sees 128 plus the signal's number."""
    inherited = signal.getsignal(signal.SIGINT)
    # While Python starts and shuts down there is nothing to clean up, so Ctrl-C may simply end the process.
    abrupt = signal.SIG_DFL if inherited is signal.default_int_handler else inherited
    try:
        signal.signal(signal.SIGINT, abrupt)
        from calib_cli import app

        try:
            signal.signal(signal.SIGINT, inherited)
            app.run()
        finally:
            signal.signal(signal.SIGINT, abrupt)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
