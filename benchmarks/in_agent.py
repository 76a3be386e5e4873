"""What the plugin adds to a real build of the agent's, and to every other process beside it."""

import collections
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.runs import SCRIPTS, progress, run
from benchmarks.workload import REQUIREMENTS
from tests.support.agent_server import ApiServer

PLUGIN = "agent-torch, all hooks of a build, warm cache"

# The rows of the result, and the owners of timed_agent.py whose seconds each adds up.
_PARTS = {
    PLUGIN: ("step", "rewrite", "interpreter"),
    "of that, the rewrite": ("rewrite",),
    "of that, starting the task's Python to ask its version and path": ("interpreter",),
    "besides that, the hooks' imports": ("imports",),
}
_STOCK_MODES = {f"The stock substitution, `pytorch_resolve: {mode}`": mode for mode in ("pip", "direct")}
_STOCK_STRIDE = 5
_PTH_RUNS = 51


def compare(workload, index, turns):
    """Name -> the median seconds of that step alone."""
    samples = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ApiServer(folder) as server:
        shared = Path(folder)
        run(workload.resolve(), index, shared)
        for turn in range(turns):
            progress(f"agent: turn {turn + 1} of {turns}")
            whole, seconds = _execute(workload, index, server, shared)
            if "+cu" not in whole.output.partition("worker: linux")[2]:
                raise SystemExit(f"the plugin chose no CUDA build:\n{whole.output}")
            for name, owners in _PARTS.items():
                samples[name].append(sum(seconds[owner] for owner in owners))
            for name, mode in _STOCK_MODES.items() if turn % _STOCK_STRIDE == 0 else ():
                samples[name].append(_execute(workload, index, server, shared, mode)[1]["step"])
    return {name: statistics.median(each) for name, each in samples.items()}


def pth_seconds(workload):
    site_packages = next(workload.prefix.glob("lib/python*/site-packages"))
    command = [workload.python, "-S", SCRIPTS / "pth.py", site_packages]
    return statistics.median(float(subprocess.check_output(command, env={})) for _ in range(_PTH_RUNS))


def _execute(workload, index, server, shared, stock_mode=None):
    """One task in a new virtual environment. ``shared`` holds the caches that outlast it."""
    python = workload.python.resolve()
    task = server.add_task(REQUIREMENTS, binary=python.name)
    manager = {
        "pip_version": "",
        "pytorch_resolve": stock_mode or "pip",
        "extra_index_url_template": f"{index.url}/cu{{}}/",
        "torch_page": f"{index.url}/cu{{}}/torch_stable.html",
        "torch_url_template_prefix": f"{index.url}/",
        "agent_torch.enabled": not stock_mode,
        "agent_torch.worker": str(workload.worker),
        "agent_torch.cache_dir": str(shared / ".cache" / "agent-torch"),
    }
    keys = {
        **{f"api.{name}_server": server.url for name in ("api", "web", "files")},
        "api.credentials": {"access_key": "benchmark", "secret_key": "benchmark"},
        "agent.disable_agent_update_check": True,
        "agent.python_binary": str(workload.python),
        "agent.cuda_version": 128,
        **{f"agent.package_manager.{key}": value for key, value in manager.items()},
    }
    with tempfile.TemporaryDirectory() as name:
        config, report = Path(name, "clearml.conf"), Path(name, "report.json")
        config.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in keys.items()))
        timed = [workload.python, SCRIPTS / "timed_agent.py", "stock" if stock_mode else "plugin", report]
        environ = {
            "CLEARML_CONFIG_FILE": str(config),
            # Linking to a compiled pip saves seconds that are no part of the step.
            "VIRTUALENV_OVERRIDE_APP_DATA": str(shared / "virtualenv"),
            "VIRTUALENV_SYMLINK_APP_DATA": "1",
            "VIRTUALENV_NO_PERIODIC_UPDATE": "1",
        }
        whole = run([*timed, "execute", "--disable-monitoring", "--id", task.id], index, name, environ)
        return whole, json.loads(report.read_text())
