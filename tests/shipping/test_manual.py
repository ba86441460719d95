"""Each page's examples run in order, in an empty folder with the sample files that they name.

A `text` block right after an example is its output, and is compared with what it prints, unless
`<!-- output varies -->` stands between the two.
"""

import io
import re
import shlex
from contextlib import redirect_stderr, redirect_stdout

import pytest
from public_api import describe_command
from support.cuda import cuda_devices
from support.devices import opencl_devices
from support.engines import tuned
from support.manual import PAGES, commands_in_prose, examples_of, is_as_shown
from support.samples import SAMPLES

import restride as rs
from restride._cli import _build_parser, main

_USES_A_DEVICE = re.compile(r"opencl:0|rs\.devices\(\)")
_TAKES_SECONDS = re.compile(
    r"^(bench|time) |timeit\(|compare\(|torch\.profiler|memory\.planned|huggingface_hub",
    re.MULTILINE,
)


def runnable_text(page):
    codes = [example.code for example in examples_of(page)]
    return "\n".join(c if isinstance(c, str) else "\n".join(map(shlex.join, c)) for c in codes)


def run_page(page, device="opencl:0"):
    text, names = runnable_text(page), {"__name__": "__main__"}
    for name, write in SAMPLES.items():
        if re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", text):
            write(name)
    for example in examples_of(page):
        with redirect_stdout(io.StringIO()) as printed:
            if isinstance(example.code, str):
                run_python(page, example, names, device)
            else:
                with redirect_stderr(printed):
                    run_commands(page, example, device, printed)
        if example.output is not None:
            found, shown = printed.getvalue(), example.output.replace("opencl:0", device)
            is_right = found if example.output_varies else is_as_shown(found, shown)
            assert is_right, f"{page.name}:{example.line} printed:\n{found}"


def run_python(page, example, names, device):
    # Padded, so that a traceback shows the page's own lines.
    source = "\n" * (example.line - 1) + example.code.replace("opencl:0", device)
    exec(compile(source, page, "exec"), names)


def run_commands(page, example, device, printed):
    for words in example.code:
        status = main([word.replace("opencl:0", device) for word in words])
        where = f"{page.name}:{example.line}: restride {shlex.join(words)}"
        assert status == 0, f"{where}\n{printed.getvalue()}"


def cases():
    for page in filter(examples_of, PAGES):
        text = runnable_text(page)
        marks = [pytest.mark.slow] if _TAKES_SECONDS.search(text) else []
        if _USES_A_DEVICE.search(text):
            yield pytest.param(page, opencl_devices, id=f"{page.stem}-opencl", marks=marks)
            marks = [pytest.mark.cuda, pytest.mark.slow]
            yield pytest.param(page, cuda_devices, id=f"{page.stem}-cuda", marks=marks)
        else:
            yield pytest.param(page, lambda: [rs.Device("cpu")], id=page.stem, marks=marks)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tuned(threads=rs.get_num_threads()):  # which undoes a page's set_num_threads
        yield
    rs.synchronize()


@pytest.mark.parametrize(("page", "find_devices"), list(cases()))
def test_the_examples_run(page, find_devices, monkeypatch):
    device = find_devices()[0]
    monkeypatch.setattr(rs, "devices", lambda: [rs.Device("cpu"), device])
    try:
        run_page(page, str(device))
    except ModuleNotFoundError as error:
        pytest.importorskip(error.name)
        raise


def test_commands_in_prose_exist():
    known = describe_command(_build_parser(), "restride")
    mentioned = set()
    for page in PAGES:
        for first, *rest in commands_in_prose(page):
            command = f"restride({first})" if first.startswith("-") else f"restride {first}"
            flags = [word.partition("=")[0] for word in rest if word.startswith("--")]
            mentioned |= {command, *(f"{command}({flag})" for flag in flags)}
    assert "restride convert" in mentioned
    assert not mentioned - known.keys()


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\nx = 0\n```\n- and\n  ```python\n  1 / x\n  ```\n", ZeroDivisionError),
        ("```sh\nrestride convert \\\n  missing.npy out.npy\n```\n", AssertionError),
        ("```python\n1 /\n```\n", SyntaxError),
        ("```sh\nrestride info --no-such-flag\n```\n", AssertionError),
        ("<!-- not run: it fails -->\n```python\n1 / 0\n```\n", ZeroDivisionError),
        ("```\n1 / 0\n```\n", AssertionError),
        ("```python\nprint(1)\n```\n\n```text\n2\n```\n", AssertionError),
        ("```sh\nrestride info\n```\n\n```text\nsomething else\n```\n", AssertionError),
        ("```python\n1\n```\n<!-- output varies -->\n```text\n1\n```\n", AssertionError),
    ],
)
def test_a_bad_example_fails(text, error, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(error):
        run_page(page)
