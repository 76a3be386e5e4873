"""Faults and range requests for the loopback index."""

import hashlib
import random
import re
import time
from urllib.parse import unquote

from agent_torch.model.wheel import wheel_at


def publish(index, path, size=50_000, *, hashed=True, seed=0):
    """Add a wheel of about that size, and return it as a page would give it."""
    filler = random.Random(f"{path}{seed}").getrandbits(8 * size).to_bytes(size, "big")
    url = index.add(path, files={"filler": filler})
    return wheel_at(url, sha256=hashlib.sha256(index.files[path]).hexdigest() if hashed else None)


def body_of(index, wheel):
    return index.files[unquote(wheel.url[len(index.origin) :])]


class Files:
    """An ``intercept`` that serves wheels with ETags and ranges.

    cuts: for each GET in turn, how many bytes it sends before the connection drops.
    delay: seconds between pieces of 10 kB.
    starts: the offset that each GET was served from.
    """

    def __init__(self, index, *, cuts=(), ranges=True, etags=True, delay=0):
        self.index, self.cuts, self.ranges, self.etags, self.delay = index, list(cuts), ranges, etags, delay
        self.starts = []
        index.intercept = self

    def __call__(self, handler):
        body = self.index.files.get(unquote(handler.path))
        if body is None or not handler.path.endswith(".whl"):
            return False
        asked = re.fullmatch(r"bytes=(\d+)-", handler.headers.get("Range", ""))
        start = int(asked[1]) if asked and self.ranges else 0
        if start >= len(body):
            return handler.reply(416)
        headers = {"Content-Length": len(body) - start}
        if self.etags:
            headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()[:16]}"'
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        end = len(body)
        if handler.command == "GET":
            self.starts.append(start)
            if self.cuts:
                end = min(end, start + self.cuts.pop(0))
                handler.close_connection = True
        handler.reply(206 if start else 200, b"", headers)
        for offset in range(start, end, 10_000) if handler.command == "GET" else ():
            handler.wfile.write(body[offset : min(end, offset + 10_000)])
            time.sleep(self.delay)
        return True
