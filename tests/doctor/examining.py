"""A torch made of tiny libraries, and the findings of the checks that import nothing."""

import os

from agent_torch.doctor import examine, static_checks
from agent_torch.model.settings import Settings
from agent_torch.worker.description import load_worker
from tests.doctor.libraries import compile_library, defining

PRESENT, GONE = "_ZN3c105Error4whatEv", "_ZN5torch8autograd10deleteNodeEPNS0_4NodeE"
RPATH, RUNPATH = "-Wl,--disable-new-dtags,-rpath,", "-Wl,--enable-new-dtags,-rpath,"


def add_torch(env, version="2.9.0+cpu", *flags, exports=(PRESENT,), requires=()):
    env.add("torch", version, *requires)
    env.write("torch/__init__.py", "raise SystemExit('a static check imported torch')")
    libc10 = compile_library(env.site / "torch/lib/libc10.so", defining(*exports), *flags)
    compile_library(env.site / "torch/_C.cpython.so", "", libc10, RPATH + "$ORIGIN/lib")
    return libc10


def findings(env, worker="cpu", **variables):
    """``worker`` is a name or a Worker."""
    kept = {key: os.environ[key] for key in ("PATH", "LD_LIBRARY_PATH") if key in os.environ}
    worker = load_worker(worker) if isinstance(worker, str) else worker
    found = static_checks(examine(env.python, worker, Settings(), {**kept, **variables}))
    assert all(finding.fix for finding in found if finding.status in ("warning", "failed"))
    return found


def check(env, name, worker="cpu", **variables):
    """The worst finding of one check, if it gave any."""
    order = ["failed", "warning", "ok", "skipped"]
    named = [finding for finding in findings(env, worker, **variables) if finding.check == name]
    return min(named, key=lambda finding: order.index(finding.status), default=None)
