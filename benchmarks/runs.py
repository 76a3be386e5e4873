"""Running commands in turns, where they can reach nothing but the loopback index."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import attrs

SCRIPTS = Path(__file__).parent / "scripts"


@attrs.frozen(kw_only=True)
class Run:
    """``memory`` is the peak resident size, and ``size`` what the index sent, both in bytes."""

    seconds: float
    memory: int
    requests: int
    rounds: int
    size: int
    output: str = ""


def sealed_environ(index, home):
    """None of the user's variables or files, and a proxy that refuses everything."""
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), index.origin)
    proxies["no_proxy"] = "127.0.0.1"
    return {
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
        "HOME": str(home),
        "PATH": "/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "AGENT_TORCH_INDEX_URL": index.url,
        "AGENT_TORCH_STORAGE_URL": index.storage_url,
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_INDEX_URL": index.pypi_url,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        # pip caches the replies of a plain HTTP server only if it trusts that server.
        "PIP_TRUSTED_HOST": "127.0.0.1",
        "UV_NO_CONFIG": "1",
        "UV_DEFAULT_INDEX": index.pypi_url,
        "UV_PYTHON_DOWNLOADS": "never",
    }


def run(command, index, home, environ=None):
    """One whole process. Every cache lies in ``home``."""
    index.traffic()
    with tempfile.NamedTemporaryFile("r") as report:
        done = subprocess.run(
            [sys.executable, "-S", SCRIPTS / "launch.py", report.name, *command],
            env={**sealed_environ(index, home), **(environ or {})},
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        measured = report.read().split()
    traffic = index.traffic()
    if done.returncode or traffic.refused:
        problem = f"asked for {traffic.refused}" if traffic.refused else "failed"
        raise SystemExit(f"{' '.join(map(str, command))} {problem}:\n{done.stdout}")
    return Run(
        seconds=float(measured[0]),
        memory=int(measured[1]),
        requests=traffic.requests,
        rounds=traffic.rounds,
        size=traffic.size,
        output=done.stdout,
    )


def cold_then_warm(command, index, environ=None):
    with tempfile.TemporaryDirectory() as home:
        return run(command, index, home, environ), run(command, index, home, environ)


def median(runs):
    names = (field.name for field in attrs.fields(Run) if field.name != "output")
    return Run(**{name: statistics.median(getattr(each, name) for each in runs) for name in names})


def progress(message):
    print(message, file=sys.stderr, flush=True)
