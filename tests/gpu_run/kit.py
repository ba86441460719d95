"""What a machine with no network may lack: wheels fetched beforehand, and their installation."""

import hashlib
import importlib.metadata
import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / "build" / "gpu-kit"

_TESTING = ["pytest>=8", "pytest-xdist>=3.6", "hypothesis", "safetensors"]
_SMALL = 2 << 20  # such a wheel stays in the kit, in case the machine's version is too old
_OLDEST_GLIBC = 17  # manylinux2014


class KitError(Exception):
    """The message gives the cause and the cure."""


def name_of(requirement):
    """Also from the name of a wheel, up to its first hyphen, or a line of `pip freeze`."""
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]*", requirement.strip())[0]).lower()


def requirements(cuda, builds):
    with (ROOT / "pyproject.toml").open("rb") as file:
        settings = tomllib.load(file)
    project = settings["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"][f"cuda{cuda}"], *_TESTING]
    return [*wanted, *settings["build-system"]["requires"], "cmake", "ninja"] if builds else wanted


def sources_digest():
    """Of all that goes into a build, so that an old one is never taken for this tree's."""
    files = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt"]
    files += (path for folder in ("csrc", "src") for path in (ROOT / folder).rglob("*"))
    digest = hashlib.sha256()
    for path in sorted(files):
        if path.is_file() and path.suffix not in (".pyc", ".so"):
            digest.update(f"{path.relative_to(ROOT)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def built_wheel(kit):
    """Restride for this tree and this Python, if the kit has it."""
    tag = "cp{}{}".format(*sys.version_info)
    return next(kit.glob(f"{sources_digest()}/restride-*-{tag}-*.whl"), None)


def pip(kit):
    """The machine's own, or else the kit's, which runs from its wheel."""
    options = ["--disable-pip-version-check", "--no-input"]
    if wheel := next(kit.glob("pip-*.whl"), None):
        return [sys.executable, str(wheel / "pip"), *options]
    if importlib.util.find_spec("pip") is None:
        raise KitError(_cure("this Python has no pip"))
    return [sys.executable, "-m", "pip", *options]


def prepare(kit, python, machine, glibc, cuda, installed, builds):
    """Fills the kit for another machine. `installed` is the text of its `pip freeze`."""
    if builds and python != "{}.{}".format(*sys.version_info):
        raise KitError(f"--build makes Restride for this Python; run it with Python {python}")
    present = {name_of(line) for line in installed.splitlines()}
    wanted = ["pip", *requirements(cuda, not builds)]
    for old in [*kit.glob("*.whl"), *kit.glob("*/restride-*.whl")]:
        old.unlink()
    kit.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
    # pip takes each of these tags to mean that version of glibc alone.
    versions = [f"_2_{minor}" for minor in range(_OLDEST_GLIBC, glibc + 1)]
    target = [f"--platform=manylinux{each}_{machine}" for each in ("2014", *versions)]
    target += f"--python-version={python}", "--only-binary=:all:"
    _run([*command, "download", f"--dest={kit}", *target, *wanted], "download the wheels")
    for wheel in kit.glob("*.whl"):
        if name_of(wheel.name.partition("-")[0]) in present and wheel.stat().st_size > _SMALL:
            wheel.unlink()
    if builds:
        folder = kit / sources_digest()
        _run([*command, "wheel", "--no-deps", f"--wheel-dir={folder}", ROOT], "build Restride")
    return sorted(kit.rglob("*.whl"))


def _run(command, purpose):
    if subprocess.run(command).returncode:
        raise KitError(f"pip could not {purpose}; its reason is above")


def missing_wheels(kit, builds):
    """The kit's wheels that this Python needs. What it has already is used as it is."""
    try:
        cuda = 12 if importlib.metadata.version("cuda-bindings").startswith("12.") else 13
    except importlib.metadata.PackageNotFoundError:
        cuda = 12 if any(kit.glob("cuda_bindings-12.*")) else 13

    def is_elsewhere(requirement):
        name = name_of(requirement)
        if name.startswith("nvidia-cuda-nvrtc"):  # it may be in a CUDA toolkit
            return not any(kit.glob("nvidia_cuda_nvrtc*"))
        return name in ("cmake", "ninja") and shutil.which(name)

    wanted = [r for r in requirements(cuda, builds) if not is_elsewhere(r)]
    if (found := _resolve(kit, wanted)) is None:
        lacking = [r for r in wanted if _resolve(kit, [r]) is None] or wanted
        raise KitError(_cure(f"neither this Python nor {kit} has {', '.join(lacking)}"))
    return found


def _resolve(kit, wanted):
    links = [f"--find-links={kit}"] if kit.is_dir() else []
    options = ["--isolated", "--dry-run", "--quiet", "--report=-", "--no-index", *links]
    result = subprocess.run([*pip(kit), "install", *options, *wanted], capture_output=True)
    if result.returncode:
        return None
    return [each["download_info"]["url"] for each in json.loads(result.stdout)["install"]]


def _cure(cause):
    python = "{}.{}".format(*sys.version_info)
    return (
        f"{cause}; on a machine with a network, run `python tests/gpu_run prepare --python "
        f"{python}`, and copy the folder that it names here"
    )
