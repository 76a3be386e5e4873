"""How the wheel of a compiled package names the torch that it was built for. Each publisher has its way::

+cu12torch2.8cxx11abiTRUE    +cu.12.8.torch.2.11    +pt212cu130    +torch2110cu130    +cu130.torch29
.../cu121/torch2.4.0/mmcv-...    .../torch-2.4/cu124/dgl-...
"""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import unquote

from agent_torch.model.versions import Backend, dotted
from agent_torch.model.wheel import Wheel

_DOTTED_TORCH = re.compile(r"(?:torch|pt)[.-]?([12])\.(\d{1,2})(?!\d)")
# natten writes the patch release too, and then goes on with the toolkit.
_TORCH_WITH_PATCH = re.compile(r"torch([12])(\d{1,2})\d(?=cu|cpu)")
_PLAIN_TORCH = re.compile(r"(?:torch|pyt|pt)([12])(\d{1,2})(?![\d.]\d)")
_CUDA = re.compile(r"cu\.?(\d{1,2})\.(\d)(?!\d)|cu(1\d|9)(\d)?(?!\d)")
_ABI = re.compile(r"cxx11abi(true|false)")


class Label(NamedTuple):
    """Each part is empty where the label does not tell it.

    torch: a series.
    kind: cpu, cuda or rocm.
    toolkit: CUDA's major, and perhaps its minor.
    """

    torch: tuple[int, ...] = ()
    kind: str = ""
    toolkit: tuple[int, ...] = ()
    cxx11_abi: bool | None = None

    @property
    def cuda(self) -> Backend | None:
        """The CUDA back end, if the label names one exactly."""
        return Backend("cuda", self.toolkit) if len(self.toolkit) > 1 else None

    def __str__(self) -> str:
        toolkit = f"CUDA {dotted(self.toolkit)}" if self.toolkit else self.kind
        return " with ".join(filter(None, [f"torch {dotted(self.torch)}" if self.torch else "", toolkit]))


def label_in(text: str) -> Label:
    """Read a version's suffix, or the path of a page or a folder."""
    text = unquote(text).lower()
    torch = _DOTTED_TORCH.search(text) or _TORCH_WITH_PATCH.search(text) or _PLAIN_TORCH.search(text)
    cuda, abi = _CUDA.search(text), _ABI.search(text)
    return Label(
        torch=(int(torch[1]), int(torch[2])) if torch else (),
        kind="cuda" if cuda else next((kind for kind in ("rocm", "cpu") if kind in text), ""),
        toolkit=tuple(int(part) for part in cuda.groups() if part) if cuda else (),
        cxx11_abi=abi[1] == "true" if abi else None,
    )


def label_of(wheel: Wheel) -> Label:
    """What a wheel's suffix tells, and else its last two folders, if those name a torch."""
    named = label_in(wheel.version.local or "")
    placed = label_in("/".join(wheel.url.partition("?")[0].split("/")[-3:-1]))
    if not placed.torch:
        return named
    either = named if named.kind else placed
    return either._replace(torch=named.torch or placed.torch, cxx11_abi=named.cxx11_abi)
