import os
import subprocess
import sys

import pytest

from agent_torch.model.errors import InputError
from agent_torch.model.settings import Settings
from agent_torch.model.versions import CPU, Backend
from agent_torch.settings import AgentKeyError, is_enabled, load_settings


@pytest.fixture
def load(tmp_path):
    def load(section, environ=None, flags=None):
        file = tmp_path / "clearml.conf"
        file.write_text(f"agent.package_manager {{\n{section}\n}}\n")
        return load_settings(flags, str(file), environ=environ or {})

    return load


def test_nothing_set_gives_the_defaults_with_the_cache_folder_expanded():
    settings = load_settings(environ={})
    assert settings == Settings(cache_dir=os.path.expanduser("~/.cache/agent-torch"))
    assert settings.sources == {}


def test_each_layer_beats_the_weaker_ones_and_is_named_as_the_source(load):
    agent = 'extra_index_url_template: "https://agent.test/whl/cu{}/"'
    block = f'{agent}\nagent_torch.index_url: "https://block.test/whl/"'
    variable = {"AGENT_TORCH_INDEX_URL": "https://one.test/ https://two.test"}
    found = [
        load(agent),
        load(block),
        load(block, variable),
        load(block, variable, {"index_url": ["https://flag.test"]}),
    ]
    assert [(settings.index_url, settings.sources["index_url"]) for settings in found] == [
        (("https://agent.test/whl",), "agent.package_manager.extra_index_url_template"),
        (("https://block.test/whl",), "agent.package_manager.agent_torch.index_url"),
        (("https://one.test", "https://two.test"), "AGENT_TORCH_INDEX_URL"),
        (("https://flag.test",), "--index-url"),
    ]


@pytest.mark.parametrize(
    ("key", "spelling", "value"),
    [
        ("backend", "auto", None),
        ("backend", "CPU", CPU),
        ("backend", '" cu126 "', Backend("cuda", (12, 6))),
        ("backend", "rocm6.4", Backend("rocm", (6, 4))),
        ("backend", "null", None),
        ("xla", "on", "on"),
        ("xla", "true", "on"),
        ("xla", "false", "off"),
        ("xla_device", "TPU", "tpu"),
        ("offline", "yes", True),
        ("enabled", "off", False),
        ("timeout", "20", 20.0),
        ("timeout", "2 seconds", 2.0),
        ("timeout", '"500ms"', 0.5),
        *(("degrade_after", time, 30) for time in ("30", "30m", '"30m"', "30 min", "0.5h", '"1800 s"')),
        ("degrade_after", "1d", 1440),
        ("wheel_cache_gb", "0.5", 0.5),
        ("storage_url", '"https://b.test/gs/"', "https://b.test/gs"),
        ("find_links", '["/srv/wheels", "https://w.test/a/"]', ("/srv/wheels", "https://w.test/a/")),
        ("cache_dir", '"~/c"', os.path.expanduser("~/c")),
    ],
)
def test_values_are_read_as_people_write_them(load, key, spelling, value):
    assert getattr(load(f"agent_torch.{key}: {spelling}"), key) == value


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("backend", "cuda"),
        ("backend", "cu12"),
        ("backend", "cu121_full"),
        ("xla", "maybe"),
        ("xla_device", "gpu"),
        ("strict", "2"),
        ("timeout", "0"),
        ("timeout", "nan"),
        *(("degrade_after", time) for time in ("1M", "1h 30m", "m", "-5m", "inf", "2 moons")),
        ("wheel_cache_gb", "-1"),
        ("index_url", "mirror.test/whl"),
        ("index_url", "https://user:hunter/2@mirror.test"),
        ("index_url", "user:hunter2@mirror.test"),
        ("storage_url", "https://a.test/x\n--pre"),
    ],
)
def test_a_bad_value_is_refused_by_its_source_without_its_password(key, value):
    name = f"AGENT_TORCH_{key.upper()}"
    with pytest.raises(InputError, match=f"^{name} cannot be .*: expected") as raised:
        load_settings(environ={name: value})
    assert "hunter" not in str(raised.value)


def test_a_size_is_not_read_as_a_time(load):
    with pytest.raises(InputError, match="expected a number of gigabytes"):
        load("agent_torch.wheel_cache_gb: 500m")


def test_an_unknown_key_suggests_the_nearest(load):
    with pytest.raises(InputError, match=r"agent_torch\.indexurl\nhint: did you mean index_url\?"):
        load('agent_torch.indexurl: "https://a.test"')


def test_a_block_that_is_a_plain_value_is_refused(load):
    with pytest.raises(InputError, match="agent_torch must be a block"):
        load("agent_torch: false")


@pytest.mark.parametrize(
    "line",
    [
        'extra_index_url_template: "https://m.test/whl/cu{}/"',
        'nightly_extra_index_url_template: "https://m.test/whl/nightly/cu{}/"',
        'rocm_extra_index_url_template: "https://m.test/whl/rocm{}.{}/"',
        'torch_page: "https://m.test/whl/cu{}/torch_stable.html"',
        'torch_page: "https://m.test/whl/torch_stable.html"',
        'torch_nightly_page: "https://m.test/whl/nightly/cu118/torch_nightly.html"',
        'torch_url_template_prefix: "https://m.test/whl/"\ntorch_page: "https://m.test/whl/cu{0}/a.html"',
    ],
)
def test_the_agents_templates_name_the_index(load, line):
    assert load(line).index_url == ("https://m.test/whl",)


def test_the_agents_other_keys_are_honoured(load):
    settings = load('pytorch_resolve: NONE\ntorch_nightly: true\nextra_index_url: ["https://e.test/s", ""]')
    assert (settings.enabled, settings.nightly) == (False, True)
    assert settings.extra_index_url == ("https://e.test/s",)
    assert load("pytorch_resolve: none", {"CLEARML_AGENT_PACKAGE_PYTORCH_RESOLVE": "pip"}).enabled


@pytest.mark.parametrize(
    ("spelling", "ceiling"),
    [
        ("12.4", (12, 4)),
        ("124", (12, 4)),
        ("12.4.1", (12, 4)),
        ("92", (9, 2)),
        ("12", (12, 0)),
        ("0", (0, 0)),
    ],
)
def test_clearml_cuda_version_is_a_ceiling(spelling, ceiling):
    assert load_settings(environ={"CLEARML_CUDA_VERSION": spelling}).cuda_ceiling == ceiling


def test_the_agents_guess_and_the_images_cuda_version_decide_nothing():
    settings = load_settings(agent_config={"agent": {"cuda_version": 0}}, environ={"CUDA_VERSION": "11.8"})
    assert settings == load_settings(environ={})


def test_variables_that_set_the_agents_keys_beat_the_file(load):
    prefix = "CLEARML_AGENT__AGENT__PACKAGE_MANAGER__"
    environ = {f"{prefix}AGENT_TORCH__BACKEND": "cpu", f"{prefix}TORCH_PAGE": '"https://m.test/cu{}/"'}
    settings = load("agent_torch { backend: cu118, strict: true }", environ)
    assert (settings.backend, settings.strict, settings.index_url) == (CPU, True, ("https://m.test",))


def test_without_a_config_file_nothing_heavy_is_imported():
    program = (
        "import sys; from agent_torch.settings import load_settings; load_settings();"
        "print(sorted({'pyhocon', 'furl', 'requests'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_a_template_that_names_no_index_root_is_told_apart_from_our_own_errors(load):
    line = 'extra_index_url_template: "https://m.test/pytorch-cu{}/simple/"'
    with pytest.raises(AgentKeyError, match="set index_url instead"):
        load(line)
    assert load(f'{line}\nagent_torch.index_url: "https://m.test/whl"').index_url == ("https://m.test/whl",)


def test_the_off_switch_works_whatever_else_is_wrong():
    config = {"agent": {"package_manager": {"agent_torch": {"typo": 1, "backend": "none"}}}}
    assert is_enabled(config, {})
    assert not is_enabled(config, {"AGENT_TORCH_ENABLED": "no"})


def test_the_variable_switches_off_although_the_block_is_no_block():
    config = {"agent": {"package_manager": {"agent_torch": False}}}
    assert not is_enabled(config, {"AGENT_TORCH_ENABLED": "no"})
    with pytest.raises(InputError, match="must be a block"):
        is_enabled(config, {})
