"""The manual as a site."""

import functools
import http.server
import re
import subprocess
import sys
import threading
import tomllib

import pytest
from support.manual import ROOT

PAGES = sorted(page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md"))
CONFIG = ROOT / "zensical.toml"


def test_every_page_is_listed():
    navigation = str(tomllib.loads(CONFIG.read_text("utf-8"))["project"]["nav"])
    assert sorted(re.findall(r"'([\w/]+\.md)'", navigation)) == PAGES
    in_readme = re.findall(
        r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text("utf-8"), re.M
    )
    assert sorted(in_readme) == [page for page in PAGES if "/" not in page and page != "index.md"]


def test_the_readme_links_to_what_exists():
    """`make docs` checks the other pages."""
    for path, anchor in re.findall(
        r"\]\(([\w/.]+)#?([\w-]*)\)", (ROOT / "README.md").read_text("utf-8")
    ):
        headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text("utf-8").lower(), re.M)
        assert not anchor or anchor.replace("-", " ") in headings, f"{path}#{anchor}"


@pytest.fixture
def site():
    pytest.importorskip("zensical")
    subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=ROOT, check=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=ROOT / "build/site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.slow
def test_the_site_loads_nothing_from_other_hosts(site, browser):
    for page in ("index", "performance", "reference/copies"):
        browser.get(f"{site}{page}.html")
        loaded = browser.execute_script(
            "return performance.getEntriesByType('resource').map(entry => entry.name)"
        )
        assert loaded
        assert [name for name in loaded if not name.startswith((site, "blob:", "data:"))] == []
        assert browser.get_log("browser") == []
    assert "non_blocking" in browser.find_element("css selector", "article").text
