"""A small working index on loopback, laid out and marked up like PyTorch's."""

import hashlib
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name

from tests.support.loopback import LoopbackServer, QuietHandler
from tests.support.wheels import build_wheel, wheel_metadata


class Index(LoopbackServer):
    """``url`` is the PyTorch index, ``pypi_url`` stands in for PyPI and ``storage_url`` for the buckets.

    ``files`` maps decoded paths to bodies. ``intercept(handler)``, if set, sees each request first and
    returns true when it has answered. With ``has_ranges``, it sends parts of files, which are no downloads.
    ``uploaded`` maps paths to the days that their pages give them, such as ``2024-01-31``.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {}
        self.uploaded = {}
        self.requests = []
        self.intercept = None
        self.max_age = 600
        self.has_ranges = False
        self.ranges = []
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/whl"
        self.pypi_url = f"{self.origin}/simple"
        self.storage_url = f"{self.origin}/storage"
        self.extensions_url = f"{self.origin}/ext"
        # Without these, a test would ask the real buckets and publishers.
        self.other_hosts = {
            "AGENT_TORCH_STORAGE_URL": self.storage_url,
            "AGENT_TORCH_EXTENSIONS_URL": self.extensions_url,
        }

    def add(self, path, requires=(), files=None, *, on=None):
        """Publish a tiny wheel at a path such as ``/whl/cpu/torch-2.4.0+cpu-py3-none-any.whl``."""
        filename = path.rpartition("/")[2]
        self.files[path] = build_wheel(filename, requires, files)
        self.files[f"{path}.metadata"] = wheel_metadata(filename, requires).encode()
        if on:
            self.uploaded[path] = on
        return self.origin + quote(path)

    @property
    def downloads(self):
        return [unquote(path) for method, path in self.requests if method == "GET" and path.endswith(".whl")]

    def page(self, path):
        parent, _, project = path.rstrip("/").rpartition("/")
        links = []
        for file, body in sorted(self.files.items()):
            folder, _, name = file.rpartition("/")
            listed = parent in (folder, folder.rpartition("/")[0])
            if (
                listed
                and name.endswith((".whl", ".tar.gz"))
                and canonicalize_name(name.split("-")[0]) == project
            ):
                href = f"{quote(file)}#sha256={hashlib.sha256(body).hexdigest()}"
                metadata = ' data-core-metadata="true"' if f"{file}.metadata" in self.files else ""
                day = f' data-upload-time="{self.uploaded[file]}T12:00:00Z"' if file in self.uploaded else ""
                links.append(f'    <a href="{href}"{metadata}{day}>{name}</a><br/>\n')
        return (
            f"<!DOCTYPE html>\n<html>\n  <body>\n{''.join(links)}  </body>\n</html>\n".encode()
            if links
            else None
        )


class Handler(QuietHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if self.server.has_ranges and "Range" in self.headers and path in self.server.files:
            self.send_range(path, self.server.files[path])
            return
        self.server.requests.append((self.command, self.path))
        if self.server.intercept and self.server.intercept(self):
            return
        body = self.server.page(path) if path.endswith("/") else self.server.files.get(path)
        if body is None:
            self.reply(403 if path.startswith("/whl") else 404)
        else:
            kind = "text/html" if path.endswith(("/", ".html")) else "application/octet-stream"
            self.reply(200, body, {"Content-Type": kind, "Cache-Control": f"max-age={self.server.max_age}"})

    do_HEAD = do_GET

    def send_range(self, path, body):
        first, last = self.headers["Range"].partition("=")[2].split("-")
        start = int(first) if first else max(0, len(body) - int(last))
        end = min(len(body), int(last) + 1) if first and last else len(body)
        self.server.ranges.append(path)
        self.reply(206, body[start:end], {"Content-Range": f"bytes {start}-{end - 1}/{len(body)}"})

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        return True
