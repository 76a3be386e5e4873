"""A download of gigabytes that is interrupted three times. The slow suite and the benchmark share it."""

import hashlib
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

from tests.support.index import Index

ROOT = Path(__file__).parents[2]
BLOCK_BYTES = 1_000_000
_FILLER = os.urandom(BLOCK_BYTES - 8)


def block(number):
    """Each block differs, so a piece in the wrong place changes the hash."""
    return number.to_bytes(8, "big") + _FILLER


class LargeFile:
    """Serves a file that is never in memory. ``stops``: the block at which each reply in turn ends."""

    def __init__(self, blocks, stops):
        self.blocks, self.stops = blocks, list(stops)
        self.starts = []
        self.stopped = threading.Semaphore(0)
        digest = hashlib.sha256()
        for number in range(blocks):
            digest.update(block(number))
        self.sha256 = digest.hexdigest()

    def __call__(self, handler):
        size = self.blocks * BLOCK_BYTES
        start = int(re.sub(r"\D", "", handler.headers.get("Range", "0")))
        self.starts.append(start)
        headers = {"Content-Length": size - start, "Content-Range": f"bytes {start}-{size - 1}/{size}"}
        handler.reply(206 if start else 200, b"", headers)
        stop, how = self.stops.pop(0) if self.stops else (self.blocks, "end")
        for number in range(start // BLOCK_BYTES, stop):
            handler.wfile.write(block(number)[max(0, start - number * BLOCK_BYTES) :])
        if how == "kill":
            self.stopped.release()
            handler.rfile.read()
        handler.close_connection = True
        return True


def interrupted_download(cache, blocks):
    """The process is killed at a quarter and at half way, and the connection drops at three quarters.

    Returns the file that was served, the path of the copy, and for each process its peak memory in bytes.
    """
    file = LargeFile(blocks, [(blocks // 4, "kill"), (blocks // 2, "kill"), (blocks * 3 // 4, "drop")])
    peaks = []
    with Index() as index:
        index.intercept = file
        url = f"{index.url}/cu126/torch-2.6.0%2Bcu126-py3-none-any.whl#sha256={file.sha256}"
        for killed in (True, True, False):
            command = [sys.executable, "-m", "tests.downloads.task", str(cache), url]
            with subprocess.Popen(
                command, cwd=ROOT, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            ) as task:
                try:
                    print(file=task.stdin, flush=True)
                    assert task.stdout.readline() == "ready\n"
                    if killed:
                        assert file.stopped.acquire(timeout=300)
                    else:
                        path = Path(task.stdout.readline().strip())
                    peaks.append(_peak_memory(task.pid))
                finally:
                    task.kill()
    return file, path, peaks


def _peak_memory(pid):
    """Linux only. Not getrusage, whose figure for a child starts at its parent's size."""
    status = Path(f"/proc/{pid}/status")
    return int(re.search(r"VmHWM:\s*(\d+) kB", status.read_text())[1]) * 1024 if status.exists() else None
