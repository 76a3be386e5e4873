"""``status --check``."""

import pytest

from agent_torch.model.errors import DriverError
from agent_torch.plugin import activation


@pytest.fixture(autouse=True)
def active_worker(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(activation, "why_inactive", lambda: None)
    monkeypatch.setattr("agent_torch.worker.detection._PROBES", ())


@pytest.fixture
def failures(cli):
    """The checks that fail, by name."""

    def run():
        result = cli("status", "--check", "--json")
        failed = {check["check"]: check for check in result.json["checks"] if not check["ok"]}
        assert result.status == bool(failed)
        assert all(check["hint"] for check in failed.values())
        return {name: f"{check['message']} {check['hint']}" for name, check in failed.items()}

    return run


def test_a_sound_worker_is_ready(cli):
    result = cli("status", "--check")
    checks = [line.split()[:2] for line in result.out.split("\n\n")[-1].splitlines()]
    assert checks == [
        ["ok", name] for name in ("variables", "worker", "table", "cache", "index", "containers")
    ]
    assert result.status == 0


def test_a_bootstrap_that_starts_a_compiled_agent_fails_the_check(failures, monkeypatch, tmp_path):
    script = tmp_path / "clearml_agent_bootstrap" / "data" / "bootstrap.sh"
    script.parent.mkdir(parents=True)
    script.parent.with_name("__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    script.write_text('exec $LOCAL_PYTHON -u -m clearml_agent "$@"')
    assert failures() == {}
    script.write_text('exec agent.bin "$@"')
    assert "[plugin-absent] set agent.bootstrap.use_bootstrap: false" in failures()["containers"]
    (tmp_path / "clearml.conf").write_text("agent.bootstrap.use_bootstrap: false")
    assert failures() == {}


@pytest.fixture
def broken_driver(monkeypatch):
    def probe(host):
        raise DriverError("the driver does not answer", "reboot")

    monkeypatch.setattr("agent_torch.worker.detection._PROBES", [probe])


def test_a_broken_driver_fails_only_the_check(failures, cli, broken_driver):
    assert failures() == {"worker": "the driver does not answer reboot"}
    assert cli("status").status == 0


def test_an_agent_that_is_kept_to_the_cpu_needs_no_driver(failures, broken_driver, tmp_path):
    (tmp_path / "clearml.conf").write_text("agent.cpu_only: true")
    assert failures() == {}


def test_a_dead_mirror_fails_although_its_pages_are_cached(failures, cli, origin, monkeypatch):
    monkeypatch.setenv("AGENT_TORCH_INDEX_URL", origin.url.replace("://", "://me:s3cret@"))
    assert cli("resolve", "requirements.txt", "--worker", "cpu", requirements="torch").status == 0
    origin.intercept = lambda handler: handler.reply(503)
    message = failures()["index"]
    assert "HTTP 503" in message and "s3cret" not in message


def test_an_offline_worker_asks_nobody(failures, origin, monkeypatch):
    monkeypatch.setenv("AGENT_TORCH_OFFLINE", "true")
    assert (failures(), origin.requests) == ({}, [])


@pytest.mark.parametrize(
    ("variable", "value", "check", "message"),
    [
        ("WORKER", "absent.json", "worker", "absent.json"),
        ("TABLE", "absent.txt", "table", "absent.txt"),
        ("FIND_LINKS", "absent", "index", "absent"),
        ("CACHE_DIR", "/dev/null/cache", "cache", "cannot write"),
        ("NEAREAST", "true", "variables", "did you mean AGENT_TORCH_NEAREST?"),
        ("nearest", "true", "variables", "did you mean AGENT_TORCH_NEAREST?"),
    ],
)
def test_a_setting_that_leads_nowhere_fails_its_check(failures, monkeypatch, variable, value, check, message):
    monkeypatch.setenv(f"AGENT_TORCH_{variable}", value)
    assert message in failures()[check]


def test_the_variables_of_a_kubernetes_service_are_no_slips(failures, monkeypatch):
    for name in ("PORT", "SERVICE_HOST", "SERVICE_PORT", "PORT_80_TCP"):
        monkeypatch.setenv(f"AGENT_TORCH_{name}", "80")
    assert failures() == {}


def test_any_command_warns_of_a_misspelt_variable(cli, monkeypatch):
    monkeypatch.setenv("AGENT_TORCH_NEAREAST", "true")
    result = cli("resolve", "requirements.txt", "--worker", "cpu", requirements="torch")
    assert result.status == 0 and "warning: unknown variable AGENT_TORCH_NEAREAST" in result.err


def test_a_slip_in_the_block_is_bad_input(cli, tmp_path):
    (tmp_path / "clearml.conf").write_text("agent.package_manager.agent_torch.wheel_cache: 40")
    result = cli("status", "--check")
    assert result.status == 2 and "did you mean wheel_cache_gb?" in result.err


def test_status_reads_both_of_the_agents_files_and_lists_only_our_keys(cli, tmp_path):
    (tmp_path / "trains.conf").write_text("agent.package_manager.agent_torch.nearest: true")
    (tmp_path / "clearml.conf").write_text("agent.package_manager.agent_torch.verify: true")
    out = cli("status").out
    assert "agent_torch.nearest)" in out and "agent_torch.verify)" in out and "cuda_ceiling" not in out
