"""The caches on a file system that really is full, or read-only: a small tmpfs in a mount namespace."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.downloads.server import publish

NAMESPACE = ("unshare", "--map-root-user", "--mount")
PROGRAM = """
import contextlib, json, pathlib, subprocess, sys
from agent_torch.model.settings import Settings
from agent_torch.index.catalog import Catalog
from agent_torch.downloads.store import Store

index, folder, fault = sys.argv[1:]
settings = Settings(index_url=(index,), cache_dir=folder, wheel_cache_gb=1)

def task(*projects):
    lookup, log = Catalog(settings).lookup(projects), []
    wheels = [each.wheels(each.versions[0])[0] for each in lookup.listings.values()]
    cached = [wheel.name for wheel in Store(settings, log.append).fetch(wheels)]
    return {"cached": cached, "log": log, "warnings": lookup.warnings, "notes": lookup.notes}

subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", folder], check=True)
task("torch")
if fault == "read-only":
    subprocess.run(["mount", "-o", "remount,bind,ro", folder], check=True)
else:
    with contextlib.suppress(OSError):
        pathlib.Path(folder, "filler").write_bytes(bytes(4 << 20))
print(json.dumps(task("torch", "torchvision"), default=str))
"""


@pytest.mark.parametrize(("fault", "words"), [("read-only", "read-only"), ("full", "no (space|room)")])
def test_what_is_cached_is_used_and_the_rest_costs_a_note(index, tmp_path, fault, words):
    mount = [*NAMESPACE, "mount", "-t", "tmpfs", "none", tmp_path]
    if not shutil.which("unshare") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    publish(index, "/whl/cpu/torch-2.4.0+cpu-py3-none-any.whl")
    publish(index, "/whl/cpu/torchvision-0.19.0+cpu-py3-none-any.whl")
    command = [*NAMESPACE, sys.executable, "-c", PROGRAM, index.url, tmp_path, fault]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    [warning], [note] = [line for line in result["log"] if line.startswith("note")], result["notes"]
    assert (result["cached"], result["warnings"]) == (["torch"], {})
    assert re.search(f"{words}.*the installer will fetch torchvision", warning.lower())
    assert re.search(f"cannot write the page cache.*{words}", note.lower())
