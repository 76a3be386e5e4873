"""Whose address a URL is: the PyTorch index's, an XLA bucket's, or the user's own."""

from __future__ import annotations

import re
from pathlib import Path

from agent_torch.model.credentials import without_user_info
from agent_torch.model.settings import DEFAULT_STORAGE_URL, PYTORCH_HOSTS, Settings

_PYTORCH = re.compile(rf"https?://({'|'.join(map(re.escape, PYTORCH_HOSTS))})(:\d+)?(/|$)", re.IGNORECASE)
_XLA_BUCKETS = ("pytorch-xla-releases", "tpu-pytorch")


def on_pytorch_host(url: str) -> bool:
    return bool(_PYTORCH.match(without_user_info(url)))


def on_lts_channel(url: str) -> bool:
    """torch 1.8.2 is there and on no page that we read, so its addresses count as the user's own."""
    return on_pytorch_host(url) and "/whl/lts/" in url


def on_index(url: str, settings: Settings) -> bool:
    known = on_pytorch_host(url) or any(_is_below(url, index) for index in settings.index_url)
    return known and not on_lts_channel(url)


def in_xla_bucket(url: str, settings: Settings) -> bool:
    storages = (DEFAULT_STORAGE_URL, settings.storage_url)
    return any(_is_below(url, f"{storage}/{bucket}") for storage in storages for bucket in _XLA_BUCKETS)


def _is_below(url: str, base: str) -> bool:
    base = without_user_info(base) if "://" in base else Path(base).absolute().as_uri()
    return f"{without_user_info(url)}/".startswith(f"{base}/")
