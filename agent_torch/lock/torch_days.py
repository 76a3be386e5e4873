"""Reading torch's release dates from the package index. PyTorch's own index does not tell them."""

from __future__ import annotations

import sys
import tempfile
from datetime import date
from pathlib import Path

from packaging.version import Version

from agent_torch.environment.uv import UvError
from agent_torch.facts.releases import releases
from agent_torch.installer import Installer, pip_flags
from agent_torch.lock.indexes import indexes_of
from agent_torch.lock.release_days import upload_in
from agent_torch.lock.resolver import Resolver
from agent_torch.model.line import requirement_line
from agent_torch.net.trust import sharing_trust


def day_on_the_package_index(torch: Version) -> date:
    """Ask the index of this interpreter's pip when a torch was uploaded. Raises UvError."""
    flags = pip_flags(sys.prefix)
    # Any wheel will do, so this asks for the newest Python that torch is known to serve.
    minor = max(int(abi[3:].rstrip("mut")) for abi in releases()[max(releases())].abis)
    target = [f"--python={sys.executable}", f"--python-version=3.{minor}", "--universal"]
    with tempfile.TemporaryDirectory(prefix="agent-torch-") as folder:
        scratch = Path(folder)
        with sharing_trust(sys.prefix, scratch, flags):
            pip = Installer(python=sys.executable, configured=flags, folder=scratch)
            resolver = Resolver(indexes_of(pip, ()), target, scratch / "uv", scratch)
            (row,) = (resolver.of_main_index() or resolver).locate([requirement_line("torch", f"=={torch}")])
    upload = upload_in(row)
    if upload is None:
        raise UvError("the package index gives no upload times")
    return upload.day
