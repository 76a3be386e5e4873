"""``CUDA_VISIBLE_DEVICES`` and the variables that are modelled on it."""

from __future__ import annotations

import re


def parse_mask(mask: str) -> list[int | str]:
    """The indexes and identifiers that a mask lets through, by CUDA's rules.

    An entry counts up to its first non-digit, so the agent's ``0:1`` (MIG) and ``0.5`` (a fraction) mean
    GPU 0. An entry that is negative or not a number ends the list, and a repeated one empties it.
    """
    entries: list[int | str] = []
    for text in map(str.strip, mask.split(",")):
        if text.startswith(("GPU-", "MIG-")):
            entries.append(text)
        elif index := re.match(r"\+?([0-9]{1,9})", text):
            entries.append(int(index[1]))
        else:
            break
    return entries if len(set(entries)) == len(entries) else []


def visible_positions(mask: str, identifiers: list[str]) -> list[int]:
    """Which of the devices a mask leaves, in its order. An entry that names no one device ends the list."""
    positions = []
    for entry in parse_mask(mask):
        named = [
            position
            for position, identifier in enumerate(identifiers)
            if entry == position or (isinstance(entry, str) and identifier.lower().startswith(entry.lower()))
        ]
        if len(named) != 1:
            break
        positions += named
    return positions
