"""The page of `epkit explain --html`, used in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import onnx
import pytest

from epkit_tools.cli import main
from tests.diagnostics.support import chain

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(
    CHROMIUM is None and not os.environ.get("EPKIT_REQUIRE_CHROMIUM"), reason="needs Chromium"
)

HOSTILE = ["</script><b>", "<!--<script>", '"><img src=x onerror=alert(1)>', "$report &amp;"]

# Uses the unchanged page from a frame around it, and leaves what it saw in its own body.
DRIVER = """<!doctype html><body><iframe src="page.html" width="1200" height="800"></iframe><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const look = () => ({
    status: page.getElementById("matches").textContent,
    names: all("#nodes tr").map((row) => row.cells[0].textContent),
  });
  const click = (target) => (target.dispatchEvent(new Event("click")), look());
  const search = (text) => {
    page.getElementById("search").value = text;
    page.getElementById("search").dispatchEvent(new Event("input"));
    return look();
  };
  const seen = {
    title: all("h1")[0].textContent,
    styled: frames[0].getComputedStyle(page.body).maxWidth,
    partitions: all("#picture .partition").length,
    copies: all("#picture .link.copied").length,
    first: look(),
    size: all("#copies tr")[0].cells[3].textContent,
    flags: all("#fallbacks li").map((item) => item.textContent.slice(0, 26)),
    hidden: all("section[hidden]").length,
    foreign: all("b, img").length,
    more: click(page.getElementById("more")),
    hostile: search("<" + "/SCRIPT><b>"),
    last: search("node4999 plain"),
    cleared: search(""),
    partition: click(all("#picture .partition")[1]),
    refusal: click(all("#refusals tr")[0]),
    all: click(page.getElementById("selection")),
  };
  document.body.textContent = JSON.stringify(seen);
};
</script>"""


def test_the_page_is_usable_at_5000_nodes_and_names_stay_text(chip, tmp_path):
    names = [*HOSTILE, *(f"node{index}" for index in range(len(HOSTILE), 5000))]
    model = tmp_path / "<b>model.onnx"
    onnx.save(chain((["Relu", "Neg"] * 20 + ["Abs"] * 9 + ["Tanh"]) * 100, names), model)
    page = tmp_path / "page.html"
    assert main(["explain", str(model), "-p", "chip", "-p", "plain", "--html", str(page)]) == 0
    assert "default-src 'none'" in page.read_text()
    assert not re.search(r"https?://", page.read_text())

    (tmp_path / "driver.html").write_text(DRIVER)
    browser = subprocess.run(
        [
            CHROMIUM,
            "--headless",
            "--no-sandbox",  # Chromium does not start as root with it, and CI runs as root.
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--allow-file-access-from-files",
            f"--user-data-dir={tmp_path / 'browser'}",
            "--dump-dom",
            (tmp_path / "driver.html").as_uri(),
        ],
        capture_output=True,
        text=True,
        timeout=300,
        check=True,
    )
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", browser.stdout, re.S)[1]))
    assert (seen["title"], seen["styled"]) == ("<b>model.onnx", "1280px")
    assert (seen["partitions"], seen["copies"], seen["foreign"]) == (200, 199, 0)
    assert (seen["size"], seen["flags"]) == ("n x 16 B", ["Fragmented: provider 'chip"])
    assert seen["hidden"] == 3
    assert seen["first"] == {"status": "5,000 of 5,000 nodes", "names": names[:200]}
    assert seen["more"]["names"] == names[:1200]
    assert seen["hostile"]["names"] == names[:2]  # The second reads a value named after the first.
    assert seen["last"]["names"] == ["node4999"]
    assert seen["partition"]["names"] == names[40:50]
    assert seen["refusal"]["status"] == "900 of 5,000 nodes"
    assert seen["all"] == seen["cleared"] == seen["first"]
