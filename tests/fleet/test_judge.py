"""How kinds of worker compare for a task, by the static table."""

import datetime
import itertools
import shutil

import attrs
import pytest

from agent_torch.fleet import judge as judging
from agent_torch.fleet.judge import INDEX_SECONDS, Judge, deciding_lines
from agent_torch.fleet.predictions import Prediction, answer_for
from agent_torch.fleet.profiles import PackageManager
from agent_torch.fleet.replays import document_of, replay_of
from agent_torch.fleet.verdicts import Judgement, Rank, Verdict
from agent_torch.index.catalog import Catalog
from agent_torch.model.findings import Code
from agent_torch.model.gpu_needs import GPUS, MEMORY
from agent_torch.model.python_choice import Pythons, RecordedPython
from agent_torch.model.settings import Settings
from agent_torch.server.tasks import Demands
from tests.support.agent_queue import Clock, profile_like

BYSTANDERS = "clearml==1.16.4\nPyYAML == 6.0.2\n\n# Detailed import analysis\nsympy==1.12\n"


def changed(kind, **fields):
    return attrs.evolve(kind, worker=attrs.evolve(kind.worker, **fields))


KINDS = {
    **{name: profile_like(name) for name in ("cpu", "t4", "h100", "rtx5090", "mi300x")},
    "only 3.11": profile_like("t4", pythons=Pythons()),
    "falls to 3.9": profile_like("t4", pythons=Pythons(installed=("3.9.2",), fallback="3.9.2")),
    "fetches": profile_like("t4", pythons=Pythons(fetchable=("3.12",))),
    "some memory": changed(profile_like("h100"), memory_gb=None),
    "old host": changed(profile_like("t4", uses_images=True), glibc="2.17", python="3.8"),
    "docker h100": profile_like("h100", uses_images=True),
    "docker 5090": profile_like("rtx5090", uses_images=True),
    **{str(installer): profile_like("rtx5090", installer=installer) for installer in PackageManager},
}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return Settings(offline=True, cache_dir=str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="module")
def judge(settings):
    return Judge(settings, pytest.fail)


def needing(**properties):
    return frozenset(properties.items())


@pytest.mark.parametrize(
    ("demands", "better", "worse", "verdicts"),
    [
        (Demands(pip="torch==2.6.0"), "t4", "rtx5090", "runs refused"),
        (Demands(pip="torch==2.8.0\nflash-attn==2.8.3"), "h100", "t4", "runs degraded"),
        (Demands(pip="torch==2.8.0\nflash-attn==2.8.3\n-r more.txt"), "h100", "t4", "unknown unknown"),
        (Demands(pip="torch==2.6.0+cpu"), "t4", "rtx5090", "runs degraded"),
        (Demands(pip="torch==2.6.0+cu124"), "t4", "cpu", "runs runs"),
        (Demands(pip="torch==2.6.0\nnvidia-cublas-cu12==12.4.5.8"), "mi300x", "cpu", "runs runs"),
        (Demands(pip="torch==2.6.0", python=RecordedPython("3.12")), "fetches", "only 3.11", "runs degraded"),
        (
            Demands(pip="torch==2.9.1", python=RecordedPython("3")),
            "only 3.11",
            "falls to 3.9",
            "runs refused",
        ),
        (Demands(pip="torch", day=datetime.date(2025, 2, 1)), "t4", "rtx5090", "runs degraded"),
        (Demands(properties=needing(**{MEMORY: "40"})), "h100", "some memory", "runs unknown"),
        (Demands(properties=needing(**{MEMORY: "40"})), "some memory", "t4", "unknown refused"),
        (Demands(properties=needing(**{GPUS: "1"}), in_repository=True), "t4", "cpu", "unknown refused"),
        (Demands(pip="torch==2.6.0"), "old host", "docker 5090", "unknown refused"),
        (Demands(pip="torch==2.8.0\nflash-attn==2.8.3"), "docker h100", "old host", "unknown unknown"),
        (Demands(pip="torch==2.6.0", has_repository=True), "uv", "pip", "unknown refused"),
        (Demands(pip="torch==2.6.0", has_repository=True), "poetry", "conda", "unknown refused"),
        (Demands(pip="torch==2.6.0"), "script", "uv", "unknown refused"),
        (Demands(pip="torch==2.6.0"), "none", "poetry", "unknown refused"),
    ],
)
def test_the_better_worker_beats_the_other(judge, demands, better, worse, verdicts):
    one, other = (judge.judgement(demands, KINDS[name]) for name in (better, worse))
    assert f"{one.verdict} {other.verdict}" == verdicts
    assert one.beats(other) and not other.beats(one)


@pytest.mark.parametrize(
    ("demands", "names"),
    [
        (Demands(pip="torch==2.8.0"), ["cpu", "t4", "rtx5090", "old host", "none"]),
        (Demands(pip="torch==2.6.0+cpu"), ["rtx5090", "script"]),
        (Demands(pip="torch==2.6.0a0+ecf3bae40a.nv25.1"), ["docker 5090", "docker h100"]),
        (Demands(pip="torch==2.4.0", python=RecordedPython("3.13")), ["docker h100", "old host"]),
        (Demands(pip="torch==1.2.0"), ["old host", "script"]),
        (Demands(pip="torch=="), ["cpu", "t4"]),
        (Demands(properties=needing(**{GPUS: "many"})), ["cpu", "t4"]),
    ],
)
def test_no_worker_waits_for_one_that_is_not_known_to_be_better(judge, demands, names):
    judgements = [judge.judgement(demands, KINDS[name]) for name in names]
    assert not any(one.beats(other) for one, other in itertools.permutations(judgements, 2))
    assert Verdict.REFUSED not in [judgement.verdict for judgement in judgements]


def test_the_drawback_is_what_lowers_the_rank_and_not_a_doubt_that_all_workers_share(judge):
    judgement = judge.judgement(Demands(pip="plain", python=RecordedPython("3.12")), KINDS["only 3.11"])
    assert judgement.verdict is Verdict.UNKNOWN
    assert "3.12" in judgement.drawback


def test_no_workers_can_wait_for_each_other_in_a_circle():
    flags = itertools.product([False, True], repeat=len(Rank._fields) + 1)
    every = [Judgement(Verdict.UNKNOWN, (), Rank(*rank), is_blind) for *rank, is_blind in flags]
    assert all(one.rank < other.rank for one in every for other in every if one.beats(other))


@pytest.mark.parametrize(
    "lines",
    [
        "",
        "torch==2.6.0\ntorchvision==0.20.1",
        "torch==2.8.0\nflash_attn==2.8.3",
        "torch==2.6.0\njax==0.4.30\njaxlib==0.4.30\nnumpy==1.26.4",
        "torch==2.6.0\nxgboost==2.1.0\nnvidia-nccl-cu12==2.18.1",
        "torch==2.6.0\ncupy-cuda12x==13.3.0",
        "torch==2.6.0\nnvidia-nccl-cu12==2.18.1\n    # via mine\nmine==1.0\n    # via -r requirements.in",
    ],
)
def test_a_list_that_is_cut_down_gets_the_judgement_of_the_whole(judge, settings, lines):
    demands, catalog = Demands(pip=BYSTANDERS + lines), Catalog(settings)
    assert "clearml" not in deciding_lines(demands.pip)
    for kind in (KINDS["cpu"], KINDS["t4"], KINDS["mi300x"], profile_like("tpu-v5e")):
        replay = replay_of(demands, kind)
        answer = answer_for(document_of(demands, "task"), replay, settings, catalog, advises=False)
        whole = Prediction(replay, answer).judgement
        cut = judge.judgement(demands, kind)
        assert (cut.verdict, cut.rank, len(cut.reasons)) == (whole.verdict, whole.rank, len(whole.reasons))


def test_where_a_warning_is_a_refusal_every_line_counts(judge):
    kind = profile_like("t4", Settings(fail_on=(Code.LINE_MENDED,)))
    assert judge.judgement(Demands(pip="torch==2.8.0\nmine==1\nmine==2"), kind).verdict is Verdict.REFUSED


class TestMemory:
    @pytest.fixture
    def planned(self, monkeypatch):
        """The lists that have been planned."""
        documents = []

        def counting(document, *arguments, **options):
            documents.append(document)
            return answer_for(document, *arguments, **options)

        monkeypatch.setattr(judging, "answer_for", counting)
        return documents

    @pytest.fixture
    def clock(self, monkeypatch):
        monkeypatch.setattr(judging, "time", Clock())
        return judging.time

    def test_freezes_with_one_stack_are_planned_once_and_not_again(self, settings, planned, clock):
        judge = Judge(settings, pytest.fail)
        for number in range(5):
            judge.judgement(Demands(pip=f"mine=={number}\ntorch==2.6.0"), KINDS["rtx5090"])
            clock.sleep(2 * INDEX_SECONDS)
        assert len(planned) == 1

    def test_a_refusal_ends_once_a_mirror_has_the_missing_file(self, index, tmp_path, clock):
        tag = "cp311-cp311-manylinux_2_28_x86_64"
        index.add(f"/whl/cpu/torch-2.8.0+cpu-{tag}.whl")
        judge = Judge(Settings(index_url=(index.url,), cache_dir=str(tmp_path / "pages")), pytest.fail)
        demands = Demands(pip="torch==2.5.9")
        assert judge.judgement(demands, KINDS["cpu"]).verdict is Verdict.REFUSED
        index.add(f"/whl/cpu/torch-2.5.9+cpu-{tag}.whl")
        # Cached pages expire by the real clock.
        shutil.rmtree(tmp_path / "pages")
        assert judge.judgement(demands, KINDS["cpu"]).verdict is Verdict.REFUSED
        clock.sleep(2 * INDEX_SECONDS)
        assert judge.judgement(demands, KINDS["cpu"]).verdict is Verdict.RUNS
