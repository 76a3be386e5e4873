"""A loopback PyPI and PyTorch index of real wheels, with ranges, metadata files and a limit on speed."""

import re
import time
from urllib.parse import quote, unquote

from packaging.utils import canonicalize_name

from agent_torch.model.files import file_sha256
from agent_torch.model.requires import metadata_in
from tests.support.index import Index

_BLOCK = 1 << 20


class RealIndex(Index):
    """``rate`` is the bytes a second that each connection gets, or None."""

    def __init__(self):
        super().__init__()
        self.rate = None
        self.max_age = 7 * 24 * 3600
        self.intercept = self._answer
        self._wheels = {}

    def publish(self, folder, backend="cu128"):
        """All of a folder's wheels on PyPI, and torch and torchvision in the back end's folder too."""
        for wheel in folder.glob("*.whl"):
            digest = file_sha256(wheel)
            for place in ["/simple", *[f"/whl/{backend}"] * wheel.name.startswith("torch")]:
                self._wheels[f"{place}/{wheel.name}"] = wheel, digest
                self.files[f"{place}/{wheel.name}.metadata"] = metadata_in(wheel)

    def page(self, path):
        parent, _, project = path.rstrip("/").rpartition("/")
        if path.startswith(("/whl/cu", "/whl/cpu")) and parent == "/whl":
            # The stock agent asks whether the back end's folder exists.
            return b"<html><body></body></html>"
        links = [
            f'<a href="{quote(url)}#sha256={digest}" data-core-metadata="true">{wheel.name}</a><br/>'
            for url, (wheel, digest) in self._wheels.items()
            if url.startswith(f"{parent}/") and canonicalize_name(wheel.name.split("-")[0]) == project
        ]
        return (
            f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>".encode()
            if links
            else super().page(path)
        )

    def _answer(self, handler):
        wheel, digest = self._wheels.get(unquote(handler.path), (None, None))
        if wheel is None:
            # uv goes on to the next index after a 404, and after a 403 only on PyTorch's own host.
            return handler.path.endswith("/") and self.page(handler.path) is None and handler.reply(404)
        size, part = (
            wheel.stat().st_size,
            re.fullmatch(r"bytes=(\d+)-(\d*)", handler.headers.get("Range", "")),
        )
        start, end = (int(part[1]), min(size, int(part[2] or size) + 1)) if part else (0, size)
        headers = {
            "Content-Length": end - start,
            "Accept-Ranges": "bytes",
            "ETag": f'"{digest}"',
            "Date": handler.date_time_string(),
            "Cache-Control": f"max-age={self.max_age}",
            **({"Content-Range": f"bytes {start}-{end - 1}/{size}"} if part else {}),
        }
        handler.reply(206 if part else 200, headers=headers)
        began = time.monotonic()
        with wheel.open("rb") as file:
            for offset in range(start, end, _BLOCK) if handler.command == "GET" else ():
                if self.rate:
                    time.sleep(max(0, began + (offset - start) / self.rate - time.monotonic()))
                handler.connection.sendfile(file, offset, min(_BLOCK, end - offset))
        return True
