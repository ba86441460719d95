import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.planning import hard_trace

from restride.memory import Plan

TRACE = "id,lower,upper,size\na,0,2,600\nb,1,3,400\nc,2,4,500\n"
PLAN = "id,lower,upper,size,offset\na,0,2,600,400\nb,1,3,400,0\nc,2,4,500,400\n"


@pytest.fixture(autouse=True)
def _files(command):
    Path("trace.csv").write_text(TRACE)
    Path("plan.csv").write_text(PLAN)


def test_writes_a_plan(command):
    summary = "3 buffers, height 1,000 bytes, optimal\n"
    assert command("plan trace.csv -o out.csv --capacity 1KiB") == (0, summary, "")
    assert Path("out.csv").read_text() == PLAN
    assert command("plan trace.csv") == (0, PLAN, summary)
    assert command("plan trace.csv -o out.json").status == 0
    assert Plan.load("out.json") == Plan.load("out.csv")


def test_a_plan_of_empty_buffers_can_lie_above_a_bound_of_zero(command):
    Path("plan.csv").write_text("id,lower,upper,size,offset\na,0,1,0,9\n")
    summary = "valid: 1 buffer, height 9 bytes, 9 bytes above the lower bound of 0\n"
    assert command("plan plan.csv --check --html a.html") == (0, summary, "")


def test_standard_output_is_utf_8_in_any_locale(command, monkeypatch):
    Path("trace.csv").write_bytes(TRACE.replace("\na,", "\n€,").encode())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert command("plan trace.csv").status == 0
    sys.stdout.flush()
    assert written.getvalue() == PLAN.replace("\na,", "\n€,").encode()


def test_a_closed_standard_output_is_named(command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert "standard output is closed" in command("plan trace.csv").refusal()


@pytest.mark.parametrize(
    "line", ["plan.csv --check", "--check plan.csv", "trace.csv --check plan.csv"]
)
def test_check_accepts(command, line):
    assert command(f"plan {line}") == (0, "valid: 3 buffers, height 1,000 bytes, optimal\n", "")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("500,400", "500,399", "'b' and 'c' both hold the bytes 399:400 at time 2"),
        ("500,400", "500,", "line 4: the offset is empty"),
        ("400,0\nc,2,4,500,400", "1,0\nc,2,4,500,1", "'b' and 'c' both hold"),
        ("c,", "d,", "'c' is in only one of"),
        ("500,400", "500,501", "needs 1,001 bytes, but the capacity is 1,000"),
    ],
)
def test_check_refuses(command, old, new, message):
    Path("plan.csv").write_text(PLAN.replace(old, new))
    assert message in command("plan trace.csv --check plan.csv --capacity 1000").refusal()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("trace.csv -o out.csv --capacity 999", 1, "cannot fit 999 bytes"),
        ("hard.csv -o out.csv --capacity 100000 --timeout 0", 1, "though there may be one"),
        ("trace.csv --check", 1, "line 1: the column 'offset' is missing"),
        ("absent.csv", 1, "cannot read absent.csv"),
        ("trace.csv -o trace.csv", 1, "named twice"),
        ("trace.csv -o out.csv --html no/a.html", 1, "its folder is missing"),
        ("trace.csv -o out.csv --html new/", 1, "cannot write new/"),
        pytest.param(
            "trace.csv -o out.csv --html /dev/null",
            1,
            "name a regular file",
            marks=pytest.mark.posix,
        ),
        ("trace.csv -o out.csv --html -", 1, "give --html a file name"),
        ("trace.csv --device cpu", 1, "names no devices"),
        ("trace.csv --capacity 1MB", 2, "expected bytes such as"),
        ("trace.csv --timeout nan", 2, "expected seconds"),
        ("", 1, "there is no TRACE"),
    ],
)
def test_refusals_write_nothing(command, line, status, message):
    hard_trace().save("hard.csv")
    assert message in command(f"plan {line}").refusal(status)
    assert sorted(os.listdir()) == ["hard.csv", "plan.csv", "trace.csv"]


@pytest.mark.posix
@pytest.mark.slow
@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--capacity", "100000"], 130)])
def test_shows_progress_and_keeps_the_best_plan_on_ctrl_c(flags, status):
    import pty

    hard_trace().save("hard.csv")
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "restride", "plan", "hard.csv", "-o", "out.csv", "--timeout=60"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(line + flags, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        while b"above the lower bound of 100,000" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == status
    os.close(ours)
    if status == 0:
        assert len(Plan.load("out.csv").offsets) == len(hard_trace().buffers)
    else:
        assert not os.path.exists("out.csv")


@pytest.mark.slow
def test_the_report_in_a_browser(command, browser):
    from selenium.webdriver import ActionChains

    name = "</script><b>{{rows}}&amp;"
    Path("<i>.csv").write_text(PLAN.replace("\na,", f"\n{name},"))
    assert command("plan '<i>.csv' --check --html report.html").status == 0
    browser.get(Path("report.html").absolute().as_uri())

    def find(selector):
        return browser.find_element("css selector", selector)

    def pointer(chart, x, y, actions=None):
        return (actions or ActionChains(browser, 0)).move_to_element_with_offset(find(chart), x, y)

    def tip_at(chart, x, y):
        pointer(chart, x, y).perform()
        return find("#tip").text

    def pixel_at(chart, x, y):
        return browser.execute_script(
            "const [c, x, y] = arguments;"
            "return [...c.getContext('2d').getImageData(c.width/2 + x, c.height/2 + y, 1, 1).data]",
            *(find(chart), x, y),
        )

    assert find("h1").text == "Memory plan: <i>.csv"
    assert "1,000 at time 1" in find("dl").text
    assert find("#peak tbody").text == f"{name} 600 60.0% 400 0 to 2\nb 400 40.0% 0 1 to 3"
    assert tip_at("#packing", -300, -100).startswith(f"Buffer {name}\n600 bytes at offset 400")
    assert tip_at("#packing", 0, 150) == "Buffer b\n400 bytes at offset 0\nAlive from 1 to 3"
    assert tip_at("#packing", -400, 150) == ""
    assert tip_at("#live", 150, 0) == "Time 2\n900 bytes alive"

    at_peak, later = pixel_at("#packing", -300, -100), pixel_at("#packing", 300, -100)
    assert at_peak[0] > at_peak[2]
    assert later[0] < later[2]
    assert (pixel_at("#live", 450, 40)[3], pixel_at("#live", 450, -50)[3]) == (255, 0)

    pointer(
        "#packing", 400, -50, pointer("#packing", 200, -100).click_and_hold()
    ).release().perform()
    assert tip_at("#packing", -400, 150).startswith("Buffer c")
    find("#reset").click()
    assert tip_at("#packing", -400, 150) == ""

    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
