"""A real nginx on loopback, from conda-forge. For slow tests."""

import contextlib
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.tools import conda_environment

CONFIG = """
daemon off;
master_process off;
# Read only under root, where the default group may not exist. A single process never changes its user.
user root root;
pid {home}/nginx.pid;
error_log {home}/error.log;
events {{}}
http {{
    access_log {access_log};
    client_body_temp_path {home}/body;
    proxy_temp_path {home}/proxy;
    fastcgi_temp_path {home}/fastcgi;
    uwsgi_temp_path {home}/uwsgi;
    scgi_temp_path {home}/scgi;
    types {{ text/html html; }}
    default_type application/octet-stream;
    server {{
        listen 127.0.0.1:{port} {ssl};
        root "{root}";
        {directives}
    }}
}}
"""


@contextlib.contextmanager
def nginx(root, directives="", *, tls=None, access_log="off"):
    """Serve a folder, and yield the origin, such as ``http://127.0.0.1:4321``.

    ``directives`` go into the server block. ``tls`` is a pair of paths: certificate and key.
    """
    prefix = conda_environment("nginx")
    program = next(path for path in (prefix / "sbin" / "nginx", prefix / "bin" / "nginx") if path.exists())
    if tls:
        directives += f"\nssl_certificate {tls[0]}; ssl_certificate_key {tls[1]};"
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        config = Path(home, "nginx.conf")
        config.write_text(
            CONFIG.format(
                home=home,
                access_log=access_log,
                port=port,
                ssl="ssl" if tls else "",
                root=root,
                directives=directives,
            )
        )
        with serving([program, "-p", home, "-e", f"{home}/error.log", "-c", config], port):
            yield f"{'https' if tls else 'http'}://127.0.0.1:{port}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(command, port):
    """Run a server's command for the length of the block, which starts once its port is open."""
    with subprocess.Popen([str(part) for part in command]) as server:
        try:
            give_up = time.monotonic() + 120
            while not _listens(port):
                assert server.poll() is None, f"{command[0]} exited with {server.returncode}"
                assert time.monotonic() < give_up, f"{command[0]} does not listen"
                time.sleep(0.05)
            yield
        finally:
            server.terminate()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
