"""Laws of the choice, on generated workers and requests against the shipped table."""

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging import tags
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch import NoBuildError, Worker
from agent_torch.facts import read_facts
from agent_torch.facts.releases import releases
from agent_torch.index.catalog import Catalog
from agent_torch.model.choice import Request, Requirement
from agent_torch.model.findings import Level, messages
from agent_torch.model.settings import Settings
from agent_torch.model.versions import numbers
from agent_torch.plan import pipeline
from agent_torch.plan.choice.choose import choose
from agent_torch.record.formats import read_document
from tests.support.index import Index

OFFLINE = Settings(offline=True, cache_dir="/nonexistent/agent-torch")
CATALOG = Catalog(OFFLINE)
VERSIONS = [str(version) for version in releases() if Version("1.10") <= version <= Version("2.12.0")]

linux = st.builds(
    Worker,
    os=st.just("linux"),
    arch=st.sampled_from(["x86_64", "x86_64", "aarch64"]),
    python=st.sampled_from(["3.9", "3.10", "3.11", "3.12"]),
    glibc=st.sampled_from(["2.17", "2.28", "2.35"]),
)
nvidia = st.builds(
    attrs.evolve,
    linux,
    accelerator=st.just("cuda"),
    driver=st.sampled_from(["450.80.02", "470.57", "525.60.13", "550.90.07", "570.86", "580.95.05"]),
    devices=st.lists(
        st.sampled_from(["3.7", "6.1", "7.0", "7.5", "8.6", "9.0", "12.0"]), min_size=1, max_size=2
    ).map(tuple),
)
pins = st.builds("torch{}{}".format, st.sampled_from(["==", "<=", ">="]), st.sampled_from(VERSIONS))
requests = st.builds(
    "{}\n{}".format, pins, st.sampled_from(["", "torchvision\n", "torchvision\ntorchaudio\n"])
)


def choice_for(text, worker):
    try:
        return pipeline.rewrite(read_document(text), worker, OFFLINE, catalog=CATALOG).choice
    except NoBuildError:
        return None


def tags_of(worker):
    """By packaging's own generators, as a check on ours."""
    ladder = [f"manylinux_2_{minor}" for minor in range(5, numbers(worker.glibc)[1] + 1)]
    platforms = [f"{name}_{worker.arch}" for name in (*ladder, "manylinux1", "manylinux2014", "linux")]
    abi = "cp{}{}".format(*worker.python_release)
    return {
        *tags.cpython_tags(worker.python_release, [abi], platforms),
        *tags.compatible_tags(worker.python_release, abi, platforms),
    }


@pytest.mark.slow
@given(requests, st.one_of(linux, nvidia))
def test_every_chosen_wheel_installs_on_the_worker_and_shares_torchs_back_end(text, worker):
    choice = choice_for(text, worker)
    for candidate in choice.candidates if choice else ():
        if candidate.wheel:
            assert candidate.wheel.tags & tags_of(worker)
            assert candidate.wheel.backend in (None, choice.backend)


@pytest.mark.slow
@given(requests, nvidia)
def test_a_choice_without_a_warning_has_a_driver_and_kernels_for_every_gpu(text, worker):
    choice = choice_for(text, worker)
    if choice is None or messages(choice.findings, Level.WARNING):
        return
    assert choice.backend.kind == "cuda"
    toolkit = ".".join(map(str, choice.backend.toolkit))
    assert numbers(worker.driver) >= numbers(read_facts("drivers")["toolkits"][toolkit]["linux"]["floor"])
    (row,) = (
        row
        for row in read_facts("kernels")["builds"]
        if choice.torch.version.base_version in row["torch"]
        and (row["backend"], row["platform"]) == (str(choice.backend), f"linux {worker.arch}")
    )
    for device in map(numbers, worker.devices):
        machine_code = any(numbers(t)[0] == device[0] and numbers(t) <= device for t in row["sass"])
        assert machine_code or any(numbers(target) <= device for target in row["ptx"] or ())


@given(st.sampled_from(VERSIONS), st.one_of(linux, nvidia))
def test_a_pinned_version_stays_or_is_refused(version, worker):
    choice = choice_for(f"torch=={version}\n", worker)
    assert choice is None or choice.torch.version.public == version


@pytest.mark.slow
@given(st.sampled_from(VERSIONS), nvidia)
def test_what_a_refusal_recommends_does_run(version, worker):
    try:
        pipeline.rewrite(read_document(f"torch=={version}\ntorchvision\n"), worker, OFFLINE, catalog=CATALOG)
    except NoBuildError as refusal:
        for hint in (hint for hint in refusal.hints if hint.startswith("the nearest")):
            advice = [word for word in hint.partition("(")[0].split() if "==" in word]
            assert choice_for("\n".join(advice), worker)


def test_the_order_of_links_never_matters(tmp_path_factory):
    worker = Worker(
        os="linux",
        arch="x86_64",
        python="3.11",
        glibc="2.35",
        accelerator="cuda",
        driver="570.86",
        devices=("8.0",),
    )
    with Index() as index:
        for folder in ("cpu", "cu118", "cu126", "cu126_full", "cu128", "rocm6.3"):
            for name in (
                "2.7.0+{}-cp311-cp311",
                "2.7.1+{}-cp311-cp311",
                "2.7.1+{}-1-cp311-cp311",
                "2.7.1+{}-cp312-cp312",
            ):
                for platform in ("linux_x86_64", "manylinux_2_28_x86_64"):
                    index.add(f"/whl/{folder}/torch-{name.format(folder.partition('_')[0])}-{platform}.whl")
        lines = index.page("/whl/torch/").decode().splitlines(keepends=True)

        @given(st.permutations(lines[3:-2]))
        def chosen_from(links):
            page = "".join([*lines[:3], *links, *lines[-2:]]).encode()
            index.intercept = lambda handler: handler.reply(200, page, {"Content-Type": "text/html"})
            settings = Settings(index_url=(index.url,), cache_dir=str(tmp_path_factory.mktemp("cache")))
            wheel = pipeline.rewrite(read_document("torch\n"), worker, settings).choice.torch.wheel
            assert (
                wheel.url == f"{index.url}/cu128/torch-2.7.1%2Bcu128-1-cp311-cp311-manylinux_2_28_x86_64.whl"
            )

        chosen_from()


@pytest.mark.parametrize("clauses", [">2.5.1,<2.6", "<2.6,>2.5.1"])
def test_the_nearest_to_an_empty_range_does_not_depend_on_the_order_of_its_clauses(clauses):
    request = Request(requirements={"torch": Requirement(name="torch", range=SpecifierSet(clauses))})
    worker = Worker(os="linux", arch="x86_64", python="3.11", glibc="2.35")
    query = pipeline.query_for(request, worker, attrs.evolve(OFFLINE, nearest=True), CATALOG)
    assert choose(query).build.version == Version("2.6.0")
