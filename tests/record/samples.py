"""One small project in each format: torch 2.6 for CUDA 12.4, with a fork, a group and an extra."""

REGISTRY = "https://registry.example/simple"
PYPIS_FOLDER = f"https://files.example/packages/ab/cd/{'e' * 60}"
TORCH_INDEX = "https://download.pytorch.org/whl/cu124"


def digest(name):
    return name.encode().hex().ljust(64, "0")[:64]


def uv_package(name, version, rest="", registry=REGISTRY, tag="py3-none-any"):
    folder = PYPIS_FOLDER if registry == REGISTRY else "https://files.example"
    url = f"{folder}/{name.replace('-', '_')}-{version}-{tag}.whl"
    return f"""
[[package]]
name = "{name}"
version = "{version}"
source = {{ registry = "{registry}" }}
wheels = [{{ url = "{url}", hash = "sha256:{digest(name + version)}" }}]
{rest}
"""


def uv_lock(needs, *packages, rest=""):
    root = f"""
[[package]]
name = "demo"
version = "1"
source = {{ editable = "." }}
dependencies = [{needs}]
{rest}
"""
    return "".join(['version = 1\nrequires-python = ">=3.9"\n', root, *packages])


UV_LOCK = uv_lock(
    """{ name = "torch" }, { name = "hub", extra = ["fast"] },
    { name = "colorama", marker = "sys_platform == 'win32'" },
    { name = "attrs", version = "23.1", marker = "python_full_version < '3.11'" },
    { name = "attrs", version = "25.1", marker = "python_full_version >= '3.11'" }""",
    uv_package("torch", "2.6.0+cu124", 'dependencies = [{ name = "nvidia-cublas-cu12" }]', TORCH_INDEX),
    uv_package("nvidia-cublas-cu12", "12.4.5.8"),
    uv_package(
        "hub", "1.0", 'optional-dependencies = { fast = [{ name = "xet" }], ui = [{ name = "gui" }] }'
    ),
    *(uv_package(name, "1.0") for name in ("xet", "gui", "colorama", "pytest", "sphinx", "plots")),
    *(uv_package("attrs", version) for version in ("23.1", "25.1")),
    rest="""optional-dependencies = { plots = [{ name = "plots" }] }
dev-dependencies = { dev = [{ name = "pytest" }], docs = [{ name = "sphinx" }] }""",
)


def poetry_package(name, version, rest=""):
    file = f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
    return f"""
[[package]]
name = "{name}"
version = "{version}"
files = [{{ file = "{file}", hash = "sha256:{digest(name + version)}" }}]
{rest}
"""


def poetry_lock(version, *packages):
    return "".join(
        [*packages, f'[metadata]\nlock-version = "{version}"\npython-versions = "^3.9"\ncontent-hash = "0"\n']
    )


POETRY_PROJECT = f"""
[tool.poetry.dependencies]
python = "^3.9"
Torch = {{ version = "~2.6", source = "gpu" }}
hub = {{ version = "^1.0", extras = ["fast"] }}
colorama = {{ version = "*", platform = "win32" }}
attrs = [{{ version = "23.1", python = "<3.11" }}, {{ version = "25.1", python = ">=3.11" }}]
plots = {{ version = "*", optional = true }}

[tool.poetry.group.dev.dependencies]
pytest = "*"

[tool.poetry.group.docs]
optional = true
dependencies = {{ sphinx = "*" }}

[[tool.poetry.source]]
name = "gpu"
url = "{TORCH_INDEX}"
priority = "explicit"
"""
_FROM_TORCH_INDEX = f'source = {{ type = "legacy", url = "{TORCH_INDEX}", reference = "gpu" }}'

POETRY_LOCK_2_0 = poetry_lock(
    "2.0",
    poetry_package(
        "torch", "2.6.0+cu124", f'{_FROM_TORCH_INDEX}\ndependencies = {{ nvidia-cublas-cu12 = "*" }}'
    ),
    poetry_package("nvidia-cublas-cu12", "12.4.5.8"),
    poetry_package(
        "hub",
        "1.0",
        """extras = { fast = ["xet (>=1)"], ui = ["gui"] }
dependencies.xet = { version = ">=1", optional = true, markers = 'extra == "fast"' }
dependencies.gui = { version = "*", optional = true }""",
    ),
    *(poetry_package(name, "1.0") for name in ("xet", "gui", "colorama", "pytest", "sphinx", "plots")),
    *(poetry_package("attrs", version) for version in ("23.1", "25.1")),
)

_MAIN = 'groups = ["main"]\n'
POETRY_LOCK_2_1 = poetry_lock(
    "2.1",
    poetry_package(
        "torch", "2.6.0+cu124", f'{_MAIN}{_FROM_TORCH_INDEX}\ndependencies = {{ nvidia-cublas-cu12 = "*" }}'
    ),
    poetry_package("nvidia-cublas-cu12", "12.4.5.8", _MAIN),
    *(poetry_package(name, "1.0", _MAIN) for name in ("hub", "xet")),
    poetry_package(
        "colorama", "1.0", """groups = ["main", "docs"]\nmarkers = { main = 'os_name == "nt"' }"""
    ),
    poetry_package("plots", "1.0", f"""{_MAIN}markers = 'extra == "plots"'"""),
    poetry_package("pytest", "1.0", 'groups = ["dev"]'),
    poetry_package("sphinx", "1.0", 'groups = ["docs"]'),
    poetry_package("attrs", "23.1", f"""{_MAIN}markers = 'python_version < "3.11"'"""),
    poetry_package("attrs", "25.1", f"""{_MAIN}markers = 'python_version >= "3.11"'"""),
)


def _pylock_package(name, version, marker="", folder=PYPIS_FOLDER):
    url = f"{folder}/{name.replace('-', '_')}-{version}-py3-none-any.whl"
    return f"""
[[packages]]
name = "{name}"
version = "{version}"
marker = "{marker}"
wheels = [{{ url = "{url}", hashes = {{ sha256 = "{digest(name + version)}" }} }}]
"""


PYLOCK = "".join(
    [
        'lock-version = "1.0"\ndefault-groups = ["dev"]\n',
        _pylock_package("torch", "2.6.0", folder=TORCH_INDEX),
        _pylock_package("nvidia-cublas-cu12", "12.4.5.8"),
        *(_pylock_package(name, "1.0") for name in ("hub", "xet")),
        _pylock_package("colorama", "1.0", "os_name == 'nt'"),
        _pylock_package("plots", "1.0", "'plots' in extras"),
        _pylock_package("pytest", "1.0", "'dev' in dependency_groups"),
        _pylock_package("sphinx", "1.0", "'docs' in dependency_groups"),
        _pylock_package("attrs", "23.1", "python_version < '3.11'"),
        _pylock_package("attrs", "25.1", "python_version >= '3.11'"),
    ]
)

PYPROJECT = f"""
[project]
name = "Demo"
dependencies = ["torch>=2.5,<2.7", "demo[hub]", "colorama; os_name == 'nt'"]
optional-dependencies = {{ hub = ["hub[fast]>=1"], plots = ["plots"] }}

[dependency-groups]
dev = [{{ include-group = "test" }}]
test = ["pytest", "hub<2"]
docs = ["sphinx"]

[tool.uv]
sources.torch = {{ index = "gpu" }}
index = [{{ name = "gpu", url = "{TORCH_INDEX}", explicit = true }}]
"""

ENVIRONMENT = """\
name: demo
channels: [pytorch, nvidia]
dependencies:
  - python=3.10
  - pytorch::pytorch=2.5.1
  - torchvision
  - pytorch-cuda=11.8
  - ffmpeg
  - matplotlib-base >=3.5, <4
  - numpy=1.26
  - tqdm=4.0.0
  - pip
  - pip:
      - tqdm==4.66.0
"""

CONDA_EXPORT = """\
# platform: linux-64
_libgcc_mutex=0.1=main
jpeg=9d=h7f8727e_0
obscure-tool=2.1=h12345_0
numpy=1.26.4=py311h08b1b3b_0
numpy-base=1.26.4=py311hf175353_0
pytorch=2.5.1=py3.11_cuda11.8_cudnn9.1.0_0
tqdm=4.66.0=pypi_0
"""

LOCKS = {
    "uv": {"uv.lock": UV_LOCK},
    "poetry 2.0": {"poetry.lock": POETRY_LOCK_2_0, "pyproject.toml": POETRY_PROJECT},
    "poetry 2.1": {"poetry.lock": POETRY_LOCK_2_1, "pyproject.toml": POETRY_PROJECT},
    "pylock": {"pylock.toml": PYLOCK},
}
EVERY_FORMAT = {
    **LOCKS,
    "pep 621": {"pyproject.toml": PYPROJECT},
    "poetry": {"pyproject.toml": POETRY_PROJECT},
    "environment": {"environment.yml": ENVIRONMENT},
    "export": {"export.txt": CONDA_EXPORT},
}
