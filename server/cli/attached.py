"""`forerun serve`, which also stops when its stdin closes. The system does that when its parent ends, by any cause."""

import os
import signal
import sys
import threading

from server.cli.main import main


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    sys.exit(main(["serve", *sys.argv[1:]]))
