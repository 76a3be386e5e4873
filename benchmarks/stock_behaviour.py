"""What the stock agent installs and what agent-torch does, as a table.

    python benchmarks/stock_behaviour.py [WORD]

Each cell is one task that a real agent builds with real pip or uv, from tiny wheels on loopback, with empty
caches. The requests to the torch index and the seconds are those of the substitution step alone. WORD picks
the rows whose title has it. A whole run takes about ten minutes, half of them with a hanging index.
"""

import json
import sys
import tempfile
import threading
import time
from pathlib import Path

import attrs

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support import tools
from tests.support.agent import Cluster
from tests.support.index import Index
from tests.support.releases import publish_releases, publish_xla, serve_stock_pages

COLUMNS = {"Stock, `pip`": "pip", "Stock, `direct`": "direct", "agent-torch": None}

_LINUX = {"os": "linux", "arch": "x86_64", "glibc": "2.35", "python": "3.11"}
# Each as we describe it, and as the agent does.
WORKERS = {
    "CUDA 12.4": ({**_LINUX, "accelerator": "cuda", "driver": "550.90.07", "devices": ["8.0"]}, "124"),
    "CUDA 11.8": ({**_LINUX, "accelerator": "cuda", "driver": "520.61.05", "devices": ["8.0"]}, "118"),
    "CPU": ("cpu", "0"),
    "TPU": ("tpu-v5e", "0"),
}

# Runs in the agent's process. Both sides have PyTorch's address built in, and are given the loopback one.
STOPWATCH = """\
import importlib.util, json, os, time

if importlib.util.find_spec("clearml_agent"):
    index = os.environ["BENCHMARK_INDEX"]
    if importlib.util.find_spec("agent_torch"):
        from agent_torch.model import settings
        settings.DEFAULT_INDEX_URL, settings.PYTORCH_HOSTS = index, ("127.0.0.1",)
    from clearml_agent.commands.worker import RequirementsManager
    from clearml_agent.helper.package.pytorch import SimplePytorchRequirement

    pages = SimplePytorchRequirement.torch_page_lookup
    pages.update({key: index + url.partition("/whl")[2] for key, url in pages.items()})
    replace = RequirementsManager.replace

    def timed(*args, **kwargs):
        start = time.time()
        try:
            return replace(*args, **kwargs)
        finally:
            with open(os.environ["BENCHMARK_STEP"], "w") as file:
                json.dump([start, time.time()], file)

    RequirementsManager.replace = timed
"""
PROGRAM = (
    "import importlib.util as u\nprint('build:', u.find_spec('torch') and __import__('torch').__version__)"
)
GPU_PINS = "torch==2.4.0\nnvidia-cublas-cu12==12.1.3.1\ntriton==3.0.0"


@attrs.frozen
class Row:
    """``also`` names the packages and variables to report beside torch."""

    title: str
    requirements: str
    worker: str = "CUDA 12.4"
    also: tuple = ()
    fault: str = ""
    uv: bool = False


ROWS = (
    Row("`torch==2.4.0`", "torch==2.4.0"),
    Row("`torch==2.1.0+cu118`", "torch==2.1.0+cu118"),
    Row("2.4.0 with cuBLAS and triton pins", GPU_PINS, "CPU", ("nvidia-cublas-cu12", "triton")),
    Row("2.4.0 with the pins of cu121", GPU_PINS, also=("nvidia-cublas-cu12",)),
    Row("`Torch==2.4.0`", "Torch==2.4.0"),
    Row("`torch`, `torchvision`", "torch\ntorchvision", also=("torchvision",)),
    Row("`torch_xla[tpu]==2.8.0`", "torch_xla[tpu]==2.8.0", "TPU", ("libtpu", "PJRT_DEVICE")),
    Row(
        "URL of a 2.1.0 wheel for Python 3.8",
        "torch @ {index}/cu118/torch-2.1.0%2Bcu118-cp38-cp38-linux_x86_64.whl",
    ),
    Row("2.4.0, the torch index answers 503", "torch==2.4.0", fault="503"),
    Row("2.4.0, the torch index hangs", "torch==2.4.0", fault="hang"),
    Row("`torch==2.8.0`", "torch==2.8.0", "CUDA 11.8"),
    Row("`torch==2.4.7`, which does not exist", "torch==2.4.7", "CPU"),
    Row('`torch==2.4.0 ; sys_platform == "darwin"`', 'torch==2.4.0 ; sys_platform == "darwin"'),
    Row("`torch==2.1.0+cu118` with uv", "torch==2.1.0+cu118", uv=True),
)


def main():
    print("| Input | Worker |", " | ".join(COLUMNS), "|")
    print("|---|---|" + "---|" * len(COLUMNS))
    for row in ROWS:
        if all(word in row.title for word in sys.argv[1:]):
            cells = [measure(row, mode) for mode in COLUMNS.values()]
            print("|", " | ".join([row.title, row.worker, *cells]), "|", flush=True)


def measure(row, stock_mode):
    if row.fault == "hang" and stock_mode == "direct":
        return "not run"
    with tempfile.TemporaryDirectory() as name, Index() as index, Cluster(index, name) as cluster:
        folder = Path(name)
        (folder / "sitecustomize.py").write_text(STOPWATCH)
        arrivals = serve(index, row.fault, cluster)
        agent = cluster.daemon(started=False, **options(row, stock_mode, index, folder))
        task = agent.execute(row.requirements.format(index=index.url), PROGRAM, expect=None, timeout=900)
        if cluster.server.refused:
            raise SystemExit(f"{row.title} tried to leave this machine: {cluster.server.refused}")
        start, end = json.loads((folder / "step.json").read_text())
        requests = sum(start <= arrival <= end for arrival in arrivals)
        return f"{outcome(row, task)}; {requests}, {end - start:.2f} s"


def serve(index, fault, cluster):
    """Fill the index, and return the list in which it notes when each request for torch arrives."""
    publish_releases(index)
    publish_releases(index, "cp38")
    publish_xla(index)
    serve_stock_pages(index)
    stock_pages, arrivals, ended = index.intercept, [], threading.Event()
    cluster.callback(ended.set)

    def intercept(handler):
        if not handler.path.startswith("/whl"):
            return False
        arrivals.append(time.time())
        if fault == "hang":
            ended.wait()
        return handler.reply(503) if fault else stock_pages(handler)

    index.intercept = intercept
    return arrivals


def options(row, stock_mode, index, folder):
    worker, cuda = WORKERS[row.worker]
    keys = {"pytorch_resolve": stock_mode or "pip", "torch_url_template_prefix": f"{index.url}/"}
    if row.uv:
        keys.update(type="uv", uv_replace_pip=True)
    return {
        "plugin": not stock_mode,
        "worker": worker,
        "config": f"agent.package_manager: {json.dumps(keys)}",
        "path": [tools.virtual_environment("uv") / "bin"] if row.uv else [],
        "environ": {
            "CUDA_VERSION": cuda,
            "PYTHONPATH": str(folder),
            "BENCHMARK_INDEX": index.url,
            "BENCHMARK_STEP": str(folder / "step.json"),
        },
    }


def outcome(row, task):
    if task.status != "completed":
        return "refused, with the reason" if "agent-torch: error:" in task.log else "fails"
    build = task.log.rpartition("build: ")[2].split()[0]
    words = [
        "no torch" if build == "None" else build if "+" in task.installed["torch"] else f"PyPI's {build}"
    ]
    seen = {**task.environ, **task.installed}
    words += [f"{name} {seen[name]}" if name in seen else f"no {name}" for name in row.also]
    return ", ".join(words + ["warns"] * ("agent-torch: warning:" in task.log))


if __name__ == "__main__":
    main()
