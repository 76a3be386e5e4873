"""A loopback index with the size, markup and headers of PyTorch's, made from the shipped table.

It runs in a process of its own, so that it shares no interpreter lock with whatever measures.

    /whl/PROJECT/, /whl/FOLDER/PROJECT/, /whl/FOLDER/    as on PyTorch's index; a missing path gives 403
    /whl/FOLDER/torch_stable.html                        the flat page that the agent's `direct` mode reads
    /tenfold/whl/PROJECT/                                each file ten times, under ten build tags
    /simple/                                             an empty PyPI

Wheels are tiny and need nothing. The server is also the proxy of everything that runs, and refuses all.
"""

import collections
import contextlib
import hashlib
import json
import re
import subprocess
import sys
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import attrs
from packaging.version import Version

from agent_torch.index.table import Table
from tests.support.wheels import build_wheel, wheel_metadata

# The first releases for which the real pages offer PEP 658 metadata.
PROJECTS = {"torch": Version("2.6"), "torchvision": Version("0.21"), "torchaudio": Version("2.6")}
ROOT = Path(__file__).resolve().parents[1]


@attrs.frozen
class Traffic:
    """What the server saw. ``refused``: the addresses that it was asked for as a proxy."""

    requests: int
    size: int
    rounds: int
    refused: list


class Index(contextlib.ExitStack):
    """Starts the server, which waits ``latency`` seconds before each reply."""

    def __init__(self, latency):
        super().__init__()
        command = [sys.executable, "-m", __name__, str(latency)]
        process = self.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True))
        self.callback(process.kill)
        self.latency = latency
        self.origin = f"http://127.0.0.1:{int(process.stdout.readline())}"
        self.url = f"{self.origin}/whl"
        self.tenfold_url = f"{self.origin}/tenfold/whl"
        self.pypi_url = f"{self.origin}/simple"
        self.storage_url = f"{self.origin}/storage"

    def traffic(self):
        """Since the last call."""
        return Traffic(**json.loads(self.read(f"{self.origin}/traffic")))

    def read(self, url):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            return reply.read()


def count_rounds(spans):
    """The longest chain of requests of which each began after the one before had been answered."""
    rounds, free_at = 0, float("-inf")
    for start, end in sorted(spans, key=lambda span: span[1]):
        if start >= free_at:
            rounds, free_at = rounds + 1, end
    return rounds


def site():
    """Path -> body, for every page and file."""
    table, bodies = Table(), {}
    flat = collections.defaultdict(list)
    for project, first_with_metadata in PROJECTS.items():
        links = collections.defaultdict(list)
        for path in table.rows(project):
            folder, _, name = unquote(path).rpartition("/")
            if "://" in folder:
                continue
            wheel = bodies[f"/whl/{unquote(path)}"] = build_wheel(name)
            attributes = ""
            if Version(name.split("-")[1]) >= first_with_metadata:
                metadata = bodies[f"/whl/{unquote(path)}.metadata"] = wheel_metadata(name).encode()
                attributes = (
                    f' data-dist-info-metadata="{_hash(metadata)}" data-core-metadata="{_hash(metadata)}"'
                )
            attributes += ' data-upload-time="2026-05-12T23:44:26Z"'
            links[folder].append(f'    <a href="/whl/{path}#{_hash(wheel)}"{attributes}>{name}</a><br/>\n')
            flat[folder].append(f'<a href="../{path}">{path}</a><br/>\n')
        everything = [link for each in links.values() for link in each]
        bodies[f"/whl/{project}/"] = _page(everything)
        bodies[f"/tenfold/whl/{project}/"] = _page(_tagged(link, n) for link in everything for n in range(10))
        for folder in filter(None, links):
            # The files at the root show on every folder's page.
            bodies[f"/whl/{folder}/{project}/"] = _page(links[folder] + links.get("", []))
    for folder in filter(None, flat):
        bodies[f"/whl/{folder}/"] = _page(
            f'<a href="{project}/">{project}</a><br/>\n' for project in PROJECTS
        )
        bodies[f"/whl/{folder}/torch_stable.html"] = "".join(flat[folder]).encode()
    return bodies


def _hash(data):
    return f"sha256={hashlib.sha256(data).hexdigest()}"


def _page(links):
    return f"<!DOCTYPE html>\n<html>\n  <body>\n{''.join(sorted(links))}  </body>\n</html>\n".encode()


def _tagged(link, number):
    return re.sub(r"(?:-\d)?((?:-[\w.]+){3}\.whl)", rf"-{number}\1", link)


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, latency):
        super().__init__(("127.0.0.1", 0), Handler)
        self.latency = latency
        self.bodies = site()
        self.spans, self.sizes, self.refused = [], [], []

    def take_traffic(self):
        traffic = Traffic(len(self.spans), sum(self.sizes), count_rounds(self.spans), self.refused)
        self.spans, self.sizes, self.refused = [], [], []
        return json.dumps(attrs.asdict(traffic)).encode()

    def handle_error(self, request, client_address):
        """uv closes the connections that it no longer needs."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        if self.path == "/traffic":
            return self.reply(200, server.take_traffic())
        if not self.path.startswith("/"):
            server.refused.append(self.path)
            return self.reply(403)
        body = server.bodies.get(unquote(self.path))
        # Counted on arrival: a client may have ended by the time of the reply.
        now = time.monotonic()
        server.spans.append((now, now + server.latency))
        server.sizes.append(len(body or b"") if self.command == "GET" else 0)
        time.sleep(server.latency)
        if body is None:
            return self.reply(403 if "/whl/" in self.path else 404)
        kind = "text/html" if self.path.endswith(("/", ".html")) else "application/octet-stream"
        return self.reply(200, body, {"Content-Type": kind, "Cache-Control": "max-age=600"})

    do_HEAD = do_CONNECT = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    with Server(float(sys.argv[1])) as running:
        print(running.server_port, flush=True)
        running.serve_forever()
