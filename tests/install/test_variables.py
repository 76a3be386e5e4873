import pytest
from packaging.version import Version

from agent_torch.model.settings import Settings
from agent_torch.model.versions import CPU, backend_named
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.projects.xla.variables import variables_for

DEVICES = {"cpu": (), "tpu": ("v5e",) * 4, "cuda": ("8.0", "8.0"), "rocm": ("gfx942",)}


def variables(packages, accelerator, environ=None, inherited=(), **settings):
    installed = {}
    for name, _, text in (package.partition("==") for package in packages.split()):
        version = Version(text or "1")
        backend = backend_named(version.local or "")
        installed[name] = Installed(name=name, version=version, backend=backend, inherited=name in inherited)
    worker = Worker(
        os="linux", arch="x86_64", python="3.10", accelerator=accelerator, devices=DEVICES[accelerator]
    )
    return variables_for(installed, worker, Settings(**settings), environ or {})


@pytest.mark.parametrize(
    ("packages", "accelerator", "expected"),
    [
        ("torch==2.9.0+cpu", "tpu", {}),
        ("torch==2.12.0+cpu torch-tpu==0.2.0 libtpu", "tpu", {}),
        ("torch-xla==2.9.0 libtpu", "tpu", {"PJRT_DEVICE": "TPU"}),
        ("torch-xla==2.9.0", "cpu", {"PJRT_DEVICE": "CPU"}),
        ("torch-xla==2.9.0", "rocm", {"PJRT_DEVICE": "CPU"}),
        ("torch==2.6.0+cu124 torch-xla==2.6.0", "cuda", {"PJRT_DEVICE": "CPU"}),
        ("torch==2.5.1+cpu torch-xla==2.5.1", "cuda", {"PJRT_DEVICE": "CPU"}),
        ("torch==2.1.0+cu121 torch-xla==2.1.0", "cuda", {"PJRT_DEVICE": "GPU", "GPU_NUM_DEVICES": "2"}),
        ("torch==2.7.0+cu126 torch-xla==2.7.0", "cuda", {"PJRT_DEVICE": "CUDA", "GPU_NUM_DEVICES": "2"}),
        (
            "torch==2.5.1+cu121 torch-xla==2.5.1 torch-xla-cuda-plugin",
            "cuda",
            {"PJRT_DEVICE": "CUDA", "GPU_NUM_DEVICES": "2", "XLA_REGISTER_INSTALLED_PLUGINS": "1"},
        ),
        ("torch-xla==1.13", "tpu", {"XRT_TPU_CONFIG": "localservice;0;localhost:51011"}),
        ("torch-xla==2.1.0+xrt", "tpu", {"XRT_TPU_CONFIG": "localservice;0;localhost:51011"}),
        ("torch-xla==1.13", "cuda", {"GPU_NUM_DEVICES": "2"}),
    ],
)
def test_each_release_and_device_gets_its_own_variables(packages, accelerator, expected):
    assert variables(packages, accelerator) == expected


@pytest.mark.parametrize("settings", [{"xla_device": "cpu"}, {"backend": CPU}])
def test_the_settings_can_keep_xla_off_the_gpu(settings):
    assert variables("torch==2.7.0+cpu torch-xla==2.7.0", "cuda", **settings) == {"PJRT_DEVICE": "CPU"}


def test_the_users_values_are_never_overridden():
    pair = "torch==2.7.0+cu126 torch-xla==2.7.0"
    assert variables(pair, "cuda", {"GPU_NUM_DEVICES": "1"}) == {"PJRT_DEVICE": "CUDA"}
    assert variables(pair, "cuda", {"PJRT_DEVICE": "CUDA"}) == {"GPU_NUM_DEVICES": "2"}


@pytest.mark.parametrize("environ", [{"PJRT_DEVICE": "CPU"}, {"XRT_TPU_CONFIG": "tpu_worker;0;node:8470"}])
def test_a_device_that_the_user_chose_is_not_contradicted(environ):
    assert variables("torch==2.0.1+cu118 torch-xla==2.0", "cuda", environ) == {}


@pytest.mark.parametrize("other", ["jax", "tensorflow", "torch-neuronx"])
def test_an_environment_of_another_xla_user_is_left_alone(other):
    assert variables(f"torch-xla==2.8.0 {other}", "tpu") == {}


def test_jax_in_the_image_is_no_such_user_but_neuron_is():
    assert variables("torch-xla==2.8.0 jax", "tpu", inherited=["jax"]) == {"PJRT_DEVICE": "TPU"}
    assert variables("torch-xla==2.8.0 libneuronxla", "cpu", inherited=["libneuronxla"]) == {}
