"""Runs a command, and ends it when standard input closes.

The study holds the other end of that pipe, so its runs end with it even if it is killed outright.
"""

import os
import subprocess
import sys
import threading

if __name__ == "__main__":
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)

    def end_with_study() -> None:
        os.read(0, 1)
        child.terminate()

    threading.Thread(target=end_with_study, daemon=True).start()
    status = child.wait()
    sys.exit(status if status >= 0 else 128 - status)
