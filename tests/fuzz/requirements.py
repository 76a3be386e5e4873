"""Fuzz a whole offline rewrite: ``python -m tests.fuzz.requirements -max_total_time=600``. Needs atheris."""

import functools
import importlib
import re

from agent_torch.record.formats import read_document
from tests.fuzz.pages import fuzz

WORKERS = ("cpu", "a100", "v100", "mi300x", "intel-max", "tpu-v5e", "mac", "windows")
INDEX = b"https://download.pytorch.org/whl"
HASH = b" --hash=sha256:" + b"ab" * 32
SEEDS = (
    b"\1torch[a]==2.6.0+cu124 ; os_name == 'posix'  # why\ntorchvision>=0.1.*,<1\nnumpy \\\n >=1\n",
    b"\2-i " + INDEX + b"/cu121 --pre -f 'a b'\ntorch==2.11.0" + HASH + b"\ncuda-toolkit==13.0.2" + HASH,
    b"\0pytorch==2.2.2\nnumpy>1\ntriton==2.2.0\n  # via\n  #  torch\n  #  a\n"
    b"nvidia-nccl-cu12==2.19.3\njax[cuda12]",
    b"\3" + INDEX + b"/cu118/torch-2.4.1%2Bcu118-cp39-cp39-win_amd64.whl#sha256=0\nxformers\n-r a.txt\n",
    b"\5torch==2.8.0\ntorch_xla[tpu] @ https://u:p@a.example/torch_xla-2.8.0-cp311-cp311-linux_x86_64.whl\nlibtpu",
    b"\4torch @ file:///a/work\n-e git+https://a/b#egg=torchaudio\nmkl==${V}\ntorch==2.8.0a0+1\npyg_lib==1+pt2"
    b"\n-f https://data.pyg.org/whl/torch-2.5.1+cu118.html",
)


@functools.lru_cache(maxsize=None)
def surroundings():
    from agent_torch.index.catalog import Catalog
    from agent_torch.model.settings import Settings
    from agent_torch.worker.description import load_worker

    settings = Settings(offline=True)
    return settings, Catalog(settings), [load_worker(name) for name in WORKERS]


def check(data):
    """Only our own errors come out, a file without a change keeps its text, and a line stays one."""
    from agent_torch.model.errors import AgentTorchError
    from agent_torch.model.files import decode
    from agent_torch.plan import pipeline

    settings, catalog, workers = surroundings()
    worker = workers[data[0] % len(workers) if data else 0]
    try:
        text = decode(data[1:], "file")
        # An absolute include would be read from this machine.
        if re.search(r"""-[-a-z]*[rct][\s='"\\]*(/|file:)""", text.replace("\\\n", ""), re.IGNORECASE):
            return
        plan = pipeline.rewrite(read_document(text), worker, settings, catalog=catalog)
    except AgentTorchError as error:
        str(error)
        return
    plan.to_json()
    if not plan.changes:
        assert plan.text.splitlines() == text.splitlines()
    for change in plan.changes:
        assert "\n" not in (change.line.code if change.line else "")


if __name__ == "__main__":
    # Loaded before the instrumentation starts, the choice and the table run at full speed.
    surroundings()
    importlib.import_module("agent_torch.plan.choice.choose")
    fuzz(check, SEEDS)
