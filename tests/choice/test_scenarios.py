"""Scenarios as data. A resolution bug becomes one more block in ``scenarios/``.

A block starts with ``[its name]``. Lists are separated by `` | ``.

    worker      the accelerator, then fields that differ from Linux x86_64, glibc 2.35, Python 3.11
    settings    key=value
    index       wheels below /whl, each with its Requires-Dist; without it, the shipped table, offline
    bucket      beside an index, the wheels that the XLA bucket lists below wheels/
    find_links  wheels in a folder
    given       the requirement lines
    picks       name, version and folder (or source) of every pick, in order
    writes      lines of the result
    warns       words of each warning; without it there must be none. ``notes`` likewise
    lacks       words that only a comment of the result may have
    refuses     words of the refusal, and ``silent`` those that it must not have
"""

import json
import re
from pathlib import Path

import pytest

import agent_torch
from agent_torch.worker.description import worker_from
from tests.support.wheels import build_wheel


def scenarios():
    for file in sorted(Path(__file__).with_name("scenarios").glob("*.txt")):
        for name, body in re.findall(r"^\[(.+)\]\n((?:.+\n)+)", file.read_text(), re.MULTILINE):
            fields = (line.split(": ", 1) for line in body.splitlines())
            yield pytest.param({key: value.split(" | ") for key, value in fields}, id=f"{file.stem}: {name}")


def worker_of(text):
    accelerator, *pairs = text.split()
    fields = {"os": "linux", "arch": "x86_64", "python": "3.11", "accelerator": accelerator}
    for key, value in (pair.split("=") for pair in pairs):
        fields[key] = json.loads(value) if value in ("true", "null", "[]") else value
    return worker_from({"glibc": "2.35", **fields} if fields["os"] == "linux" else fields, "scenario")


def bucket_listing(paths):
    keys = "".join(f"<Contents><Key>wheels/{path}</Key></Contents>" for path in paths)
    return f"<ListBucketResult><IsTruncated>false</IsTruncated>{keys}</ListBucketResult>".encode()


def settings_of(scenario, request):
    settings = dict(pair.split("=") for pair in scenario.get("settings", ()))
    if "index" in scenario:
        index = request.getfixturevalue("index")
        for path, *requires in map(str.split, scenario["index"]):
            index.add(f"/whl/{path}", requires)
        if "bucket" in scenario:
            index.files["/storage/pytorch-xla-releases"] = bucket_listing(scenario["bucket"])
        settings.update(index_url=index.url, storage_url=index.storage_url)
    else:
        settings["offline"] = True
    if "find_links" in scenario:
        folder = request.getfixturevalue("tmp_path") / "links"
        folder.mkdir()
        for name in scenario["find_links"]:
            (folder / name).write_bytes(build_wheel(name))
        settings["find_links"] = str(folder)
    return settings


def described(candidate):
    place = candidate.wheel.folder if candidate.source == "wheel" else candidate.source
    return f"{candidate.name} {candidate.version.public if candidate.version else '-'} {place}"


def assert_says(sentences, words):
    assert len(sentences) == len(words), sentences
    assert all(word in sentence for sentence, word in zip(sentences, words)), sentences


@pytest.mark.parametrize("scenario", list(scenarios()))
def test_scenario(scenario, request):
    options = {"worker": worker_of(scenario["worker"][0]), **settings_of(scenario, request)}
    text = "\n".join([*scenario["given"], ""])
    if "refuses" in scenario:
        with pytest.raises(agent_torch.NoBuildError) as refusal:
            agent_torch.resolve(text, **options)
        assert [word for word in scenario["refuses"] if word not in str(refusal.value)] == [], refusal.value
        assert [word for word in scenario.get("silent", ()) if word in str(refusal.value)] == []
        return
    plan = agent_torch.resolve(text, **options)
    assert [described(candidate) for candidate in plan.choice.candidates] == scenario["picks"]
    assert_says(plan.warnings, scenario.get("warns", ()))
    assert_says([note for note in plan.notes if "over a year old" not in note], scenario.get("notes", ()))
    assert set(scenario.get("writes", ())) <= set(plan.text.splitlines()), plan.text
    assert [word for word in scenario.get("lacks", ()) for line in plan.lines if word in line.code] == []
    assert agent_torch.resolve(plan.text, **options).text == plan.text
