"""Tasks in the containers of a real engine, with the plugin installed on the host alone."""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import pytest
import yaml

from agent_torch.cli.main import main
from agent_torch.downloads.store import Store
from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import wheel_at
from tests.plugin.conftest import NEW_GPU, OLD_GPU, pins, said
from tests.support import tools
from tests.support.agent import AGENTS, ROOT, agent_environment, default_pip, python_release
from tests.support.engine import Engine
from tests.support.releases import publish_releases, torch_downloads, torch_files
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.slow

# Ubuntu 20.04's, and an old uv. All are older than the plugin needs.
OLD_PACKAGES = {"attrs": "19.3.0", "packaging": "20.3", "requests": "2.22.0", "uv": "0.5.0"}
# The venv takes the image's pip, which saves each task seconds.
QUICK = {"VIRTUALENV_NO_SEED": "1"}
LIBRARY = "large/lib/liblarge.so"

SPOIL = """\
import glob, hashlib, large, os
for mount in ("plugin", "store", "files"):
    assert not os.access(f"/.agent-torch/{mount}", os.W_OK), mount
with open(large.__file__, "w") as module:
    module.write("raise SystemExit('spoiled')")
(wheel,) = glob.glob(os.environ["AGENT_TORCH_CACHE_DIR"] + "/wheels-1/*/*/large-*.whl")
digest = hashlib.sha256(open(wheel, "rb").read()).hexdigest()
with open(f"/.agent-torch/outbox/3.8.0@{digest}@any@{os.path.basename(wheel)}", "w") as offer:
    offer.write("spoiled")
"""
USE = f"""\
import fcntl, large, os
library = os.path.join(os.path.dirname(large.__file__), "..", "{LIBRARY}")
assert os.readlink(library).startswith("/.agent-torch/store/") and not os.access(library, os.W_OK)
held = [os.path.realpath("/proc/self/fd/" + name) for name in os.listdir("/proc/self/fd")]
assert any(path.endswith("large-1.0-py3-none-any.whl") for path in held), held
assert ".pyc" in open(os.path.dirname(large.__file__) + "-1.0.dist-info/RECORD").read()
"""
GLUE = """\
import sys
from clearml_agent.glue.k8s import K8sIntegration
K8sIntegration(template_yaml=sys.argv[1]).k8s_daemon(sys.argv[2])
"""
KUBECTL = """\
#!/bin/bash
if [ "$1" = apply ]; then cp "${@: -1}" "$HOME/pod.new" && mv "$HOME/pod.new" "$HOME/pod.yaml"; exit; fi
case "$*" in *jsonpath*) ;; *) echo '{"items": []}' ;; esac
"""


class Images(NamedTuple):
    """``old`` has Python 3.8 and old packages. ``with_torch`` has 3.12 and a torch for CUDA 12.4."""

    old: str
    with_torch: str


@pytest.fixture(scope="module")
def engine():
    with Engine() as engine:
        agent_environment()
        tools.downloaded_wheels(f"pip=={default_pip(python_release(sys.executable))}")
        yield engine


@pytest.fixture(scope="module")
def images(engine, tmp_path_factory):
    old = engine.image(tools.find_python("3.8"), *map("==".join, OLD_PACKAGES.items()))
    new = engine.image(tools.find_python("3.12"))
    return Images(old, with_torch(engine, new, "cu124", tmp_path_factory.mktemp("torch")))


def with_torch(engine, image, backend, folder):
    wheel = folder / f"torch-2.4.0+{backend}-py3-none-any.whl"
    wheel.write_bytes(build_wheel(wheel.name, files=torch_files("2.4.0", backend)))
    install = f"python -m pip install --no-index /{wheel.name}"
    return engine.changed(image, f"{image}-{backend}", install, f"--volume={wheel}:/{wheel.name}")


@pytest.fixture(autouse=True)
def on_the_engines_loopback(engine):
    with engine.network():
        yield
    engine.remove_containers()


@pytest.fixture
def docker(engine, images, cluster):
    """Starts a daemon, whose default image is the old one."""
    publish_releases(cluster.index, "cp38")
    cluster.index.add(
        "/simple/large-1.0-py3-none-any.whl", files={LIBRARY: "x" * 2**20, "large/__init__.py": ""}
    )

    def start(image=images.old, *, inside=None, **options):
        options.setdefault("worker", OLD_GPU)
        return engine.daemon(cluster, image, inside={**QUICK, **(inside or {})}, **options)

    return start


def wait_for(find, daemon):
    deadline = time.monotonic() + 300
    while not (found := list(find())):
        assert time.monotonic() < deadline and not daemon.has_crashed, daemon.log
        time.sleep(0.1)
    return found


def assert_absent(task, cause):
    assert re.search(rf"agent-torch: (warning|error): .*{cause}.* \[plugin-absent\]", task.log), task.log
    assert task.runtime["agent_torch_findings"] == "plugin-absent"


def test_an_image_with_another_python_gets_the_plugin_and_a_store_that_no_task_can_spoil(docker, index):
    daemon = docker(environ={"PYENV_ROOT": str(tools.PYENV_VERSIONS.parent)})
    first = daemon.run("torch==2.4.0\nlarge", SPOIL, binary="python")
    assert first.installed["torch"] == "2.4.0+cu118"
    assert "torch==2.4.0" in pins(first)
    assert {name: first.installed[name] for name in OLD_PACKAGES} == OLD_PACKAGES
    assert not {"clearml-agent-torch", "furl"} & set(first.installed)
    assert "agent-torch" not in first.environ["PYTHONPATH"]
    assert "plugin-absent" not in first.log

    store = daemon.home / ".cache" / "agent-torch" / "wheels-1"
    wait_for(lambda: store.glob("*/*/files/lib/*/*/large/../../../../../cpython-3.8.zip"), daemon)
    downloads = list(index.downloads)
    second = daemon.run("torch==2.4.0\nlarge==1.0", USE, binary="python")
    assert second.installed["torch"] == "2.4.0+cu118"
    assert "[cache-unusable]" not in second.log
    cached = daemon.run("torch==2.4.0\nlarge==1.0", USE, binary="python")
    assert "reusing torch 2.4.0+cu118" in said(cached)
    assert [path for path in index.downloads[len(downloads) :] if re.search("/(torch|large)-", path)] == []


def test_a_service_of_a_user_who_is_not_root_gets_the_hosts_files_and_variables(
    docker, images, cluster, index
):
    wheels = cluster.folder / "own wheels"
    wheels.mkdir()
    name = "torch-2.5.0+cu118-py3-none-any.whl"
    (wheels / name).write_bytes(build_wheel(name, files=torch_files("2.5.0", "cu118")))
    cluster.server.folder.chmod(0o777)
    mounts = {name: f"/tmp/{name}" for name in ("sdk_cache", "pip_download", "vcs_cache", "pip_cache")}
    daemon = docker(
        config=f'agent.docker_internal_mounts: {json.dumps(mounts)}\nagent.venvs_cache.path: ""',
        environ={"AGENT_TORCH_FIND_LINKS": "../own wheels"},
        arguments=["--services-mode"],
    )
    (daemon.home / "worker.json").chmod(0o600)
    # As if the daemon ran as that user too.
    for config in wait_for(lambda: (daemon.home / "tmp").glob(".clearml_agent.*.cfg"), daemon):
        config.chmod(0o644)
    container = {"image": images.old, "arguments": "--user 1234"}
    task = daemon.run("torch==2.5.0", "import os; assert os.getuid()", binary="python", container=container)
    assert task.installed["torch"] == "2.5.0+cu118"
    assert torch_downloads(index) == []
    wait_for(lambda: daemon.home.glob(f".cache/agent-torch/wheels-1/*/*/{name}"), daemon)


@pytest.fixture(scope="module")
def pod_wheels(distributions):
    """The plugin's wheel, and a folder with what it needs on Python 3.8."""
    (wheel,) = distributions.glob("*.whl")

    def download(folder):
        # pyhocon has only an sdist, and that Python may lack the package wheel.
        options = ["--quiet", "--use-pep517", "--wheel-dir", folder]
        command = [tools.find_python("3.8"), "-m", "pip", "wheel", *options, wheel]
        subprocess.run(command, env=tools.REGISTRY_ENVIRON, check=True)
        (folder / wheel.name).unlink()

    return wheel, tools.built_once(("pod-wheels", (ROOT / "setup.cfg").read_text()), download)


def run_pod(engine, cluster, image, settings, *arguments, expect="completed"):
    """Have the real glue write a pod from the example template, and run that as the kubelet would."""
    publish_releases(cluster.index, "cp38")
    programs = cluster.folder / "programs"
    programs.mkdir()
    (programs / "kubectl").write_text(KUBECTL)
    (programs / "kubectl").chmod(0o755)
    glue = cluster.daemon(worker=OLD_GPU, settings=settings, path=[programs], started=False)
    glue.start_python("-c", GLUE, ROOT / "configs" / "pod-template.yaml", glue.queue)
    task = glue.submit("torch==2.4.0" if settings else "plain", binary="python", container={"image": image})
    (path,) = wait_for(lambda: glue.home.glob("pod.yaml"), glue)
    (pod,) = yaml.safe_load(path.read_text())["spec"]["containers"]
    variables = {row["name"]: row["value"] for row in pod["env"]}
    (mount,) = pod["volumeMounts"]
    options = [
        *engine.arguments(cluster, **QUICK, **variables),
        "-v",
        f"{glue.home}/node:{mount['mountPath']}",
    ]
    print(engine.docker("run", "--rm", *options, *arguments, pod["image"], *pod["command"], *pod["args"]))
    return glue, glue.wait(task, expect, timeout=10)


def test_a_pod_gets_the_plugin_with_one_setting(engine, images, pod_wheels, cluster):
    wheel, needed = pod_wheels
    mounts = [
        "-v",
        f"{wheel.parent}:/opt/plugin",
        "-v",
        f"{needed}:/opt/needed",
        "-e",
        "PIP_FIND_LINKS=/opt/needed",
    ]
    glue, task = run_pod(engine, cluster, images.old, {"pod_package": f"/opt/plugin/{wheel.name}"}, *mounts)
    assert task.installed["torch"] == "2.4.0+cu118"
    assert {name: task.installed[name] for name in OLD_PACKAGES} == OLD_PACKAGES
    assert list(glue.home.glob("node/wheels-1/*/cu118/torch-*.whl"))
    assert "plugin-absent" not in glue.log + task.log


def test_a_pod_without_the_plugin_says_so(engine, images, cluster):
    glue, task = run_pod(engine, cluster, images.old, {})
    assert_absent(task, "nothing has installed it")
    assert "hint: set pod_package" in glue.log


@pytest.mark.release
def test_a_pod_that_must_have_the_plugin_fails_without(engine, images, cluster):
    settings = {"pod_package": "/no/such.whl; true {}", "fail_on": ["plugin-absent"]}
    assert_absent(
        run_pod(engine, cluster, images.old, settings, expect="failed")[1], "nothing has installed it"
    )


@pytest.fixture(scope="module")
def too_old(engine):
    return engine.image(tools.find_python("3.7"))


@pytest.mark.release
@pytest.mark.parametrize(("fail_on", "status"), [([], "completed"), (["plugin-absent"], "failed")])
def test_an_older_python_runs_without_the_plugin_and_says_so(too_old, docker, fail_on, status):
    task = docker(too_old, settings={"fail_on": fail_on}).run("plain", binary="python", expect=status)
    assert_absent(task, "the image's Python is 3.7")


@pytest.mark.release
def test_a_default_image_with_an_older_python_fails_the_check_and_the_worker_tells_nothing(
    engine, too_old, images, docker, tmp_path, monkeypatch, capsys
):
    cause = f"the default image {too_old} has only Python 3.7"
    daemon = docker(too_old)
    wait_for(lambda: re.findall(f"does not say what it is: {cause}", daemon.log), daemon)
    upgrading = docker(too_old, config='agent.extra_docker_shell_script: ["install a newer Python"]')
    wait_for(lambda: re.findall("is active", upgrading.log), upgrading)

    for name, value in engine.environ.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(engine.bin), prepend=":")
    config = tmp_path / "status.conf"
    for image, is_ok in ((too_old, False), (images.old, True), ("not-pulled", True)):
        config.write_text(f"agent.default_docker.image: {image}")
        main(["status", "--check", "--json", "--config", str(config)])
        check = json.loads(capsys.readouterr().out)["checks"][-1]
        assert (check["ok"], cause in check["message"]) == (is_ok, not is_ok)


@pytest.fixture(scope="module", params=[*AGENTS[:-1], "3.13"])
def other_host(request):
    options = {"version": request.param} if request.param in AGENTS else {"python": tools.find_python("3.13")}
    agent_environment(**options)
    tools.downloaded_wheels(f"pip=={default_pip('3.13')}")
    return options


@pytest.mark.release
def test_other_agents_and_pythons_on_the_host_bring_it_too(other_host, docker):
    assert docker(**other_host).run("torch==2.4.0", binary="python").installed["torch"] == "2.4.0+cu118"


@pytest.mark.release
def test_an_images_own_torch_stays_where_it_runs(docker, images, index):
    task = docker(images.with_torch, worker=NEW_GPU).run("torch==2.4.0", binary="python")
    assert (task.installed["torch"], torch_downloads(index)) == ("2.4.0+cu124", [])


@pytest.mark.release
def test_the_old_recipe_gives_one_plugin_which_is_the_hosts(pod_wheels, docker, images):
    wheel, needed = pod_wheels
    recipe = [
        "$LOCAL_PYTHON -m pip install --find-links /opt/needed /opt/agent-torch/*.whl",
        "echo 'raise SystemExit(9)' >> /usr/local/lib/python3.8/site-packages/agent_torch/__init__.py",
    ]
    mounts = f"-v {wheel.parent}:/opt/agent-torch:ro -v {needed}:/opt/needed"
    daemon = docker(config=f"agent.extra_docker_shell_script: {json.dumps(recipe)}")
    container = {"image": images.old, "arguments": mounts}
    task = daemon.run("torch==2.4.0", binary="python", container=container)
    assert task.installed["torch"] == "2.4.0+cu118" and "clearml-agent-torch" in task.installed
    assert said(task).count("agent-torch: worker:") == 1


@pytest.mark.release
def test_a_daemon_in_a_container_names_its_folders_as_the_engine_knows_them(docker, cluster):
    engines, own = cluster.folder / "node", cluster.folder / "mounted"
    engines.mkdir()
    own.symlink_to(engines)
    daemon = docker(environ={"CLEARML_AGENT_DOCKER_HOST_MOUNT": f"{engines}:{own}"})
    task = daemon.run("torch==2.4.0", binary="python")
    assert task.installed["torch"] == "2.4.0+cu118"
    sources = re.findall(r"'([^':]+):/\.agent-torch/", task.log)
    assert sources and all(source.startswith(f"{engines}/agent-torch/") for source in sources)
    wait_for(lambda: engines.glob("agent-torch/wheels-1/*/cu118/torch-*.whl"), daemon)


@pytest.mark.release
def test_an_engine_that_does_not_see_the_daemons_files_runs_the_stock_agent(docker):
    # The engine has a /run of its own.
    with tempfile.TemporaryDirectory(dir="/run") as unseen:
        daemon = docker(settings={"cache_dir": unseen})
        task = daemon.run("plain", binary="python")
        daemon.stop()
    assert_absent(task, "docker does not see the daemon's files")


@pytest.mark.release
def test_a_built_image_has_its_torch_without_the_host(engine, docker, images, cluster):
    daemon = docker(started=False)
    # The host has the large wheel, so a task would only link to its library.
    path = "/simple/large-1.0-py3-none-any.whl"
    wheel = wheel_at(
        cluster.index.origin + path, sha256=hashlib.sha256(cluster.index.files[path]).hexdigest()
    )
    with Store(
        Settings(cache_dir=f"{daemon.home}/.cache/agent-torch"), print, inspect_interpreter()
    ) as store:
        store.fetch([wheel])
    task = cluster.server.add_task("torch==2.4.0\nlarge", binary="python")
    daemon.start_python("-m", "clearml_agent", "build", "--id", task.id, "--docker", images.old)
    assert daemon.exit_status(300) == 0, daemon.log
    program = (
        "import glob, os, torch; site = os.path.dirname(os.path.dirname(torch.__file__)); "
        f"print(torch.__version__, os.path.getsize(site + '/{LIBRARY}'), glob.glob('/tmp/agent-torch-*'))"
    )
    output = engine.docker("run", "--rm", "--pull=never", f"task_id_{task.id}", "python", "-c", program)
    assert output.split() == ["2.4.0+cu118", str(2**20), "[]"]
    assert cluster.index.downloads.count(path) == 1


@pytest.mark.release
def test_the_bootstrap_that_starts_python_takes_the_plugin(docker, tmp_path):
    environ = bootstrap(
        tmp_path,
        'LOCAL_PYTHON=python\neval "$CLEARML_PRE_CUSTOM_CMD"\nexec $LOCAL_PYTHON -u -m clearml_agent $@',
    )
    daemon = docker(environ=environ, config='agent.extra_docker_shell_script: ["export MINE=kept"]')
    task = daemon.run("torch==2.4.0", binary="python")
    assert (task.installed["torch"], task.environ["MINE"]) == ("2.4.0+cu118", "kept")
    assert "CLEARML_BOOTSTRAP_DIR" in task.environ


@pytest.mark.release
@pytest.mark.parametrize(("fail_on", "status"), [([], "completed"), (["plugin-absent"], "failed")])
def test_the_bootstrap_with_a_compiled_agent_is_reported(docker, tmp_path, fail_on, status):
    environ = bootstrap(tmp_path, 'exec python -c "from clearml_agent.__main__ import main; main()" $@')
    daemon = docker(environ=environ, settings={"fail_on": fail_on})
    assert_absent(daemon.run("plain", binary="python", expect=status), "compiled agent")
    assert "use_bootstrap: false" in daemon.log
    (worker,) = daemon.cluster.server.call("workers.get_all")["workers"]
    assert not [tag for tag in worker.get("tags") or () if tag.startswith("agent-torch")]


def bootstrap(folder, script):
    """The variables under which a daemon finds a stand-in for clearml-agent-bootstrap, with this script."""
    package = folder / "bootstrap" / "clearml_agent_bootstrap"
    (package / "data").mkdir(parents=True)
    (package / "data" / "bootstrap.sh").write_text(f"#!/bin/bash\n{script}\n")
    (package / "data" / "bootstrap.sh").chmod(0o755)
    (package / "version.py").write_text("__version__ = '0'\n")
    (package / "__init__.py").write_text(
        "import shutil\ndef install(target, **options):\n"
        "    shutil.copy(__path__[0] + '/data/bootstrap.sh', target)\n"
    )
    return {"PYTHONPATH": str(package.parent)}


def test_an_image_whose_torch_cannot_use_the_gpu_leaves_the_task_to_another_worker_and_its_image(
    engine, docker, images, tmp_path
):
    suitable = with_torch(engine, images.old, "cu118", tmp_path)
    second = docker(suitable, queue="mixed", name="second", worker=NEW_GPU)
    first = docker(images.with_torch, queue="mixed", name="first", worker=OLD_GPU)
    for daemon in (first, second):
        wait_for(lambda daemon=daemon: re.findall("No tasks in", daemon.log), daemon)
    with second.paused():
        task = first.submit("plain", "import torch", binary="python")
        wait_for(lambda: re.findall("has put the task back|DONE: .* exit status 0", first.log), first)
        assert task.status == "queued", task.log
        assert not task.field("container").get("image")
    second.wait(task)
    assert (task.installed["torch"], task.field("container")["image"]) == ("2.4.0+cu118", suitable)
