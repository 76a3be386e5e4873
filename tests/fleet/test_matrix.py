import collections
import json

import pytest

from agent_torch.plan import pipeline
from tests.fleet.conftest import OLD_DRIVER
from tests.support.agent_server import ApiServer
from tests.support.releases import FLEET_TAG

FLEET = f"""
workers {{ build: cpu, new-1: l4, new-2: l4, old: {OLD_DRIVER} }}
queues {{ default: [build], gpu: [new-1, new-2, old], amd: mi300x }}
"""
RECORDED = "numpy==2.1.0\ntorch==2.9.1\ntorchvision==0.24.1\n"


@pytest.fixture
def matrix(cli):
    def run(*options, fleet=FLEET, requirements=RECORDED):
        arguments = ("matrix", "requirements.txt", "--fleet", "fleet.conf", *options)
        return cli(*arguments, fleet=fleet, requirements=requirements)

    return run


def test_the_table_gives_each_workers_build_or_why_it_has_none(matrix):
    result = matrix()
    table, note, verdict = result.out.split("\n\n")
    assert table.splitlines() == [
        "WORKER  MACHINE                  PYTHON  VERDICT  BUILD    PACKAGES",
        "build   cpu                      3.11    runs     cpu      torch 2.9.1, torchvision 0.24.1",
        "new-1   NVIDIA L4, driver 570    3.11    runs     cu128    torch 2.9.1, torchvision 0.24.1",
        "new-2   NVIDIA L4, driver 570    3.11    runs     cu128    torch 2.9.1, torchvision 0.24.1",
        "old     NVIDIA A100, driver 470  3.11    refused  -        CANNOT RUN: driver [1]",
        "amd     rocm gfx942              3.11    runs     rocm6.4  torch 2.9.1, torchvision 0.24.1, "
        "pytorch-triton-rocm 3.5.1",
    ]
    assert note.startswith("[1] ") and "470.182.03" in note and "hint: " in note
    assert verdict.splitlines() == [
        "Workers that can run it: 4 of 5",
        "Queues that can: default, amd",
        "Queues that cannot: gpu (old)",
        "Newest torch that runs on all: torch==2.7.1 torchvision==0.22.1",
    ]
    assert (result.status, result.err) == (1, "")


def test_workers_that_refuse_for_one_reason_share_a_note(matrix):
    fleet = f'workers {{ old: {OLD_DRIVER}, older {{ like: old, glibc: "2.31" }} }}'
    table, note, _ = matrix(fleet=fleet).out.split("\n\n")
    assert table.count("CANNOT RUN: driver [1]") == 2
    assert note.startswith("[1] nothing that the requirements allow runs on this worker\n")


def test_the_newest_on_all_does_run_on_all(matrix):
    pins = matrix("--json").json["newest"]["pins"]
    result = matrix("--strict", requirements="\n".join(pins))
    assert result.status == 0 and "5 of 5" in result.out


def test_the_json_says_what_resolve_says_on_each_worker(matrix, cli, tmp_path):
    answer = matrix("--json").json
    assert (answer["format"], answer["runs"]) == (1, False)
    assert answer["queues"]["gpu"] == {
        "runs": False,
        "verdict": "refused",
        "workers": ["new-1", "new-2", "old"],
        "undescribed": [],
    }
    assert answer["workers"]["old"]["error"]["causes"] == ["driver"]
    assert len({tuple(row) for row in answer["workers"].values()}) == 1
    for row in answer["workers"].values():
        (tmp_path / "worker.json").write_text(json.dumps(row["worker"]))
        alone = cli("resolve", "requirements.txt", "--worker", "worker.json", "--json")
        assert row["runs"] == (alone.status == 0)
        assert row["packages"] == (alone.json["packages"] if row["runs"] else [])


def test_nearest_moves_only_the_workers_that_need_it(matrix):
    result = matrix("--nearest", "--json")
    versions = {name: row["packages"][0]["version"] for name, row in result.json["workers"].items()}
    assert (result.status, versions["old"], versions["new-1"]) == (0, "2.7.1+cu118", "2.9.1+cu128")
    strict = matrix("--nearest", "--strict", "--json")
    assert (strict.status, strict.json["workers"]["old"]["error"]["causes"]) == (1, ["strict"])


def test_a_workers_own_backend_counts_and_this_machines_cuda_version_does_not(matrix, monkeypatch):
    monkeypatch.setenv("CLEARML_CUDA_VERSION", "11.8")
    rows = matrix("--json", fleet="workers { a: l4, b { like: l4, backend: cpu } }").json["workers"]
    assert [row["backend"] for row in rows.values()] == ["cu128", "cpu"]


def test_the_newest_on_all_does_not_depend_on_the_records_day(matrix):
    fleet = "workers { old: l4, new: rtx5090 }"
    newest = matrix("--json", "--as-of", "2025-03-01", fleet=fleet, requirements="torch").json["newest"]
    assert newest["pins"] == ["torch==2.9.1"]


def test_the_newest_on_all_skips_a_release_that_one_worker_lacks(matrix, origin):
    """Each worker's own newest is not enough: the cpu's is 2.9.1 and the old driver's 2.7.1."""
    del origin.files[f"/whl/cpu/torchvision-0.22.1+cpu-{FLEET_TAG}.whl"]
    assert matrix("--json").json["newest"]["pins"] == ["torch==2.6.0", "torchvision==0.21.0"]


def test_the_newest_on_all_leaves_no_tpu_idle(matrix, origin):
    origin.add(f"/whl/cpu/torch-2.10.0+cpu-{FLEET_TAG}.whl")
    assert matrix("--json", fleet="workers: [cpu]", requirements="torch").json["newest"]["torch"] == "2.10.0"
    newest = matrix("--json", fleet="workers: [cpu, tpu-v5e]", requirements="torch").json["newest"]
    assert newest == {"torch": "2.9.1", "pins": ["torch==2.9.1"], "warnings": []}


def test_the_newest_on_all_names_a_package_that_it_leaves_out(matrix):
    newest = matrix("--json", fleet="workers: [cpu]", requirements="torch\nflash-attn").json["newest"]
    assert [warning.partition(":")[0] for warning in newest["warnings"]] == ["flash-attn is left out"]


def test_it_says_so_when_no_torch_runs_on_all(matrix):
    result = matrix(fleet="workers: [cpu, mac]", requirements="torch")
    assert result.status == 1 and result.out.endswith("No torch on the index runs on all of them\n")


def test_a_worker_that_a_marker_spares_does_not_hold_the_others_back(matrix):
    result = matrix(fleet="workers: [cpu, mac]", requirements='torch==2.6.0; sys_platform == "linux"')
    assert result.status == 0 and "nothing of the torch family" in result.out
    assert result.out.endswith("runs on all: torch==2.9.1\n")


def test_a_list_that_may_hide_torch_is_unknown_and_asks_nothing(matrix, origin):
    result = matrix(requirements="ultralytics==8.0.100")
    assert result.status == 0 and result.out.endswith("Queues that may: default, gpu, amd\n")
    assert "0 of 5; 5 unknown" in result.out and "pass --check" in result.out
    assert origin.requests == []


@pytest.mark.parametrize(
    ("requirements", "verdict"),
    [
        ('[project]\nname = "x"\ndependencies = ["torch==2.6.0"]', "refused"),
        ('[project]\nname = "x"\n[project.optional-dependencies]\ngpu = ["torch==2.6.0"]', "unknown"),
        ("torch==${TORCH}", "unknown"),
        ("torch @ git+https://git.example/pytorch", "unknown"),
        ("torch == 2.6.0+cpu", "degraded"),
        ("torch==2.7.1", "runs"),
        ("# nothing", "runs"),
    ],
)
def test_the_verdict_says_yes_only_to_what_was_judged_and_uses_the_gpu(matrix, requirements, verdict):
    answer = matrix("--json", fleet="queues { rtx: rtx5090 }", requirements=requirements).json
    verdicts = {answer["verdict"], answer["workers"]["rtx"]["verdict"], answer["queues"]["rtx"]["verdict"]}
    assert verdicts == {verdict}


@pytest.mark.parametrize("listed", ["vllm==0.8.5", "vllm==0.8.5\ntorch==2.6.0"])
def test_the_newest_on_all_is_one_that_a_release_of_vllm_takes(matrix, origin, listed):
    origin.add(f"/whl/cu128/torch-2.9.2+cu128-{FLEET_TAG}.whl")
    fleet = "workers: [l4, rtx5090]"
    pins = matrix("--json", fleet=fleet, requirements=listed).json["newest"]["pins"]
    assert pins == ["torch==2.9.1", "vllm>=0.14,<0.17"]
    assert matrix("--json", fleet=fleet, requirements="\n".join(pins)).json["verdict"] == "runs"


def test_names_need_no_fleet_file_and_gpus_are_shown_by_name(cli):
    result = cli("matrix", "requirements.txt", "--fleet", "h200,a10g", requirements=RECORDED)
    assert result.status == 0 and "NVIDIA H200" in result.out and "NVIDIA A10G" in result.out


def test_a_queue_that_describes_its_worker_is_named_once(matrix):
    out = matrix(fleet="queues { rtx-q: rtx5090 }", requirements="torch==2.6.0").out
    assert "Queues that cannot: rtx-q\n" in out and "no kernels for compute capability 12.0" in out
    assert out.count("RTX 5090") == 1


def test_a_python_refusal_names_the_python_that_would_do(matrix):
    out = matrix("--offline", fleet="workers: [t4]", requirements="torch==1.12.1").out
    assert "hint: torch==1.12.1 (cu116) runs here with Python 3.10" in out


def test_a_gap_in_a_mirror_is_no_fault_of_the_worker(matrix):
    result = matrix("--json", fleet="workers: [mi300x]", requirements="torch==2.7.0")
    error = result.json["workers"]["mi300x"]["error"]
    assert error["causes"][0] == "missing" and "`agent-torch mirror`" in error["hints"][0]


def test_an_unreadable_line_is_bad_input_and_no_workers_fault(matrix):
    result = matrix(requirements="torch==")
    assert (result.status, result.out) == (2, "") and "requirements.txt:1" in result.err


def test_an_outage_is_one_note_that_all_rows_share(matrix, origin, monkeypatch):
    monkeypatch.setenv("AGENT_TORCH_INDEX_URL", origin.url.replace("://", "://me:s3cret@"))
    origin.intercept = lambda handler: handler.reply(503)
    out = matrix(fleet="workers: [cpu, l4, h100]").out
    assert out.count(" [1]\n") == 3 and out.count("HTTP 503") == 1
    assert "s3cret" not in out


def test_a_thousand_workers_cost_what_one_costs(matrix, origin, monkeypatch, tmp_path):
    plans = []
    predict = pipeline.predict
    monkeypatch.setattr(pipeline, "predict", lambda *args, **more: plans.append(1) or predict(*args, **more))

    def cost(count):
        monkeypatch.setenv("AGENT_TORCH_CACHE_DIR", str(tmp_path / f"cache-{count}"))
        origin.requests.clear()
        plans.clear()
        rows = "\n".join(f"w{number}: l4" for number in range(count))
        assert f"{count} of {count}" in matrix(fleet=f"workers {{ {rows} }}").out
        assert plans
        return sorted(origin.requests), len(plans)

    assert cost(1000) == cost(1)


@pytest.mark.parametrize("root_pages", [True, False])
def test_no_page_is_fetched_twice_however_the_workers_differ(matrix, origin, monkeypatch, root_pages):
    table, _, verdict = matrix().out.split("\n\n")
    monkeypatch.setenv("AGENT_TORCH_CACHE_DIR", "empty")
    origin.requests.clear()
    origin.max_age = 0
    origin.intercept = lambda handler: not root_pages and handler.path.count("/") < 4 and handler.reply(404)
    # PyTorch's back-end pages list the shared files too, and this index's do not.
    origin.files[f"/whl/rocm6.4/pytorch_triton_rocm-3.5.1-{FLEET_TAG}.whl"] = b""
    assert matrix().out.split("\n\n")[::2] == [table, verdict]
    assert set(collections.Counter(origin.requests).values()) == {1}


def test_a_tasks_requirements_serve_matrix_and_resolve(matrix, cli, tmp_path):
    expected = matrix("--json").json["workers"]["amd"]
    with ApiServer(tmp_path) as server:
        api = {"api_server": server.url, "credentials": {"access_key": "a", "secret_key": "b"}}
        (tmp_path / "clearml.conf").write_text(f"api: {json.dumps(api)}")
        task = server.add_task(RECORDED)
        source = ("--task", task.id, "--config", "clearml.conf", "--json")
        answer = cli("matrix", *source, "--fleet", "fleet.conf").json
        plan = cli("resolve", *source, "--worker", "mi300x").json
    assert answer["workers"]["amd"] == expected and plan["packages"] == expected["packages"]
    assert f"task {task.id}:2" in answer["workers"]["old"]["error"]["message"]


@pytest.mark.parametrize("source", [(), ("requirements.txt", "--task", "abc")], ids=["neither", "both"])
def test_it_takes_a_file_or_a_task(cli, source):
    with pytest.raises(SystemExit, match="2"):
        cli("matrix", *source, "--fleet", "fleet.conf")
