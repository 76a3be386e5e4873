"""Rewrites against the shipped table, and ways to read their results."""

import re
import tempfile

import attrs
from packaging.utils import canonicalize_name

from agent_torch.index.catalog import Catalog
from agent_torch.model.settings import Settings
from agent_torch.plan import pipeline
from agent_torch.record.formats import read_document
from agent_torch.worker.description import load_worker

# Offline, nothing is written there.
OFFLINE = Settings(offline=True, cache_dir=f"{tempfile.gettempdir()}/agent-torch-tests-unused")
CATALOG = Catalog(OFFLINE)
INDEX = "https://download.pytorch.org/whl"
HASH = "--hash=sha256:" + "0" * 64


def worker(name, **fields):
    """``old`` is an A100 whose driver ends at CUDA 11."""
    if name == "old":
        return attrs.evolve(load_worker("a100"), driver="470.182.03", **fields)
    return attrs.evolve(load_worker(name), **fields)


def rewrite(text, on="cpu", base=None, **settings):
    if not isinstance(text, str):
        text = "".join(f"{line}\n" for line in text)
    return pipeline.rewrite(
        read_document(text, folder=base),
        worker(on) if isinstance(on, str) else on,
        attrs.evolve(OFFLINE, **settings),
        catalog=None if {"index_url", "table", "offline"} & set(settings) else CATALOG,
    )


def code(text):
    """The logical lines, without comments. On purpose, none of the product's reader."""
    lines = text.replace("\\\n", " ").split("\n")
    return [line for raw in lines if (line := " ".join(re.sub(r"(^|\s)#.*", "", raw).split()))]


def installs(plan):
    """Project -> its line."""
    named = ((re.match(r"[A-Za-z][\w.-]*", line), line) for line in code(plan.text))
    return {canonicalize_name(name[0]): line for name, line in named if name}


def options(plan):
    return [line for line in code(plan.text) if line.startswith("-")]


def build(plan, name="torch"):
    """Such as ``2.5.1 cu124``, from the URL in the text."""
    folder, version = re.search(r"/([^/]+)/\w+-([\w.]+)[%-][^/]*\.whl", installs(plan)[name]).groups()
    return f"{version} {folder}"


def warned(plan, *words):
    return any(all(word in warning for word in words) for warning in plan.warnings)
