"""The findings of a build, kept in its venv, for the tasks that get that venv from the cache."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Sequence

from agent_torch.model.credentials import hide_credentials
from agent_torch.model.files import write_atomically
from agent_torch.model.findings import Code, Finding, Level
from agent_torch.model.line import Line

FINDINGS_FORMAT = 1
_FILE = "agent-torch-findings.json"
# These are about the environment. The others are about one list, and a freeze of it finds the venv too.
_LASTING = (
    *(Code.ASSUMED_SUPPORT, Code.FOREIGN_BUILD, Code.IDLE_ACCELERATOR, Code.LIMITED_SUPPORT),
    *(Code.PACKAGE_DROPPED, Code.RUNTIME_SKIPPED, Code.VERSION_MOVED),
)


def keep_findings(venv: Path, asked: Sequence[Line], findings: Sequence[Finding]) -> None:
    # The next task may have been recorded on the very Python that this one was moved to.
    rows = [finding.to_json() for finding in dict.fromkeys(findings) if finding.code is not Code.PYTHON_MOVED]
    kept = {"format": FINDINGS_FORMAT, "list": _digest(asked), "findings": rows}
    write_atomically(venv / _FILE, json.dumps(kept).encode())


def kept_findings(venv: Path, asked: Sequence[Line]) -> list[Finding]:
    """Nothing for a venv that has no such file."""
    try:
        kept = json.loads((venv / _FILE).read_bytes())
    except FileNotFoundError:
        return []
    findings = [Finding(Code(row["code"]), Level(row["level"]), row["message"]) for row in kept["findings"]]
    is_same_list = kept["list"] == _digest(asked)
    return [finding for finding in findings if is_same_list or finding.code in _LASTING]


def _digest(lines: Sequence[Line]) -> str:
    return hashlib.sha256(
        hide_credentials("\n".join(line.code for line in lines)).encode(errors="replace")
    ).hexdigest()
