"""Runs a command, then writes its seconds and peak memory to a file: launch.py FILE COMMAND...

Linux counts a parent's memory towards its child's peak, so the parent has to be as small as this.
"""

import os
import sys
import time

report, *command = sys.argv[1:]
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
seconds = time.perf_counter() - started
with open(report, "w") as file:
    print(seconds, usage.ru_maxrss * 1024, file=file)
sys.exit(bool(status))
