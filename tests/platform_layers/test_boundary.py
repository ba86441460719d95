"""Only the two platform layers know which system they are on."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON_LAYER, NATIVE_LAYER = ROOT / "src/restride/_platform", ROOT / "csrc/platform"

# The system's name, and what only some systems have or what differs among them.
PYTHON = re.compile(
    r"""(?x)
    \bsys\.(platform|getwindowsversion)\b | \bos\.(name|uname)\b
    | \bplatform\.(system|uname|platform|mac_ver|win32_ver)\( | \bhasattr\((os|signal|mmap),
    | \bfrom\ (sys\ import\ .*platform|os\ import\ |platform\ import\ )
    | \b(import|from)\ (resource|fcntl|pwd|grp|termios|pty|msvcrt|winreg|_winapi)\b
    | \bos\.(sysconf|sched_|posix_|p(read|write)|(read|write)v|fork|register_at_fork|RTLD_
        |fch|fdatasync|ftruncate|f?statvfs|gete?[ug]id|sendfile|copy_file_range|getloadavg
        |O_(NONBLOCK|TMPFILE|DIRECT|CLOEXEC|NOFOLLOW|BINARY))
    | \bsignal\.(SIG(HUP|PIPE|KILL|ALRM|BREAK)|alarm|setitimer|pthread_)
    | \bmmap\.(PROT_|MAP_|MADV_) | \bCDLL\(None | \b(WinDLL|windll)\b
    """
)
NATIVE = re.compile(
    r"""(?x)
    \b(_WIN32|_WIN64|_MSC_VER|__MINGW\w+|__APPLE__|__MACH__|__linux__|__unix__|__GLIBC__)\b
    | \#\s*include\s*<(sys/\w+|unistd|pthread|sched|dlfcn|fcntl|malloc|windows)\.h>
    """
)


def offences(pattern, layer, *globs):
    paths = [path for glob in globs for path in ROOT.glob(glob) if layer not in path.parents]
    assert len(paths) > 50
    return [
        f"{path.relative_to(ROOT)}:{number}: {line.strip()}"
        for path in paths
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1)
        if pattern.search(line)
    ]


def test_no_other_python_file_asks_for_the_system():
    assert offences(PYTHON, PYTHON_LAYER, "src/**/*.py") == []


def test_no_other_native_file_asks_for_the_system():
    assert offences(NATIVE, NATIVE_LAYER, "csrc/**/*.cpp", "csrc/**/*.h", "src/**/*.cpp") == []


def test_the_patterns_find_what_the_layers_do():
    assert all(PYTHON.search(path.read_text("utf-8")) for path in PYTHON_LAYER.glob("*/[a-z]*.py"))
    assert all(NATIVE.search((NATIVE_LAYER / f"{s}.cpp").read_text()) for s in ("posix", "windows"))


def public_names(path):
    names = {}
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.FunctionDef):
            names[node.name] = ast.unparse(node.args), ast.unparse(node.returns)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            names[node.targets[0].id] = None
    return {name: signature for name, signature in names.items() if not name.startswith("_")}


@pytest.mark.parametrize("name", ["files.py", "machine.py", "process.py"])
def test_every_system_has_the_same_functions(name):
    posix, windows = (public_names(PYTHON_LAYER / system / name) for system in ("posix", "windows"))
    assert posix
    assert posix == windows
