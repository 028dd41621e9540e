"""The HTML report, as text and in a browser."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest

import inloco as il
from tests.helpers.check_models import HOSTILE, LARGE, SPELLED, hostile_model

FILLERS = 5000

# Uses the page as a reader would, and leaves what it saw in the title.
READER = """<script>
const seen = { errors };
const all = (selector) => [...document.querySelectorAll(selector)];
const one = (selector) => all(selector)[0];
const names = () => all("#records td.name").map((each) => each.textContent);
const press = (scope, text) =>
  all(`${scope} button`).find((each) => each.textContent.startsWith(text)).click();
const type = (text) => { one("#search").value = text; one("#search").dispatchEvent(new Event("input")); };
const pixels = () => one("canvas").toDataURL();

seen.title = one("#model").textContent;
seen.faults = one("#faults").textContent;
seen.scripts = all("script").length;
seen.rows = names().length;
press("#filters", "causes");
seen.causes = names();
press("#filters", "all");
press("#records", "max");
seen.greatest = names()[0];
press("#records", "max");
seen.least = names()[0];
const before = pixels();
type("FILLER 4321");
seen.found = names();
seen.isDimmed = pixels() !== before;
type("/script><!");
seen.hostile = names();
one("#records td").click();
seen.detail = one("#detail b").textContent;
const box = one("#chosen").getBoundingClientRect();
const pointer = { clientX: box.x + box.width / 2, clientY: box.y + 50 };
one("canvas").dispatchEvent(new PointerEvent("pointermove", pointer));
seen.tip = one("#tip b").textContent;
type("filler");
one("#faults button").click();
seen.chosen = one("#records .chosen .name").textContent;
const light = getComputedStyle(document.body).backgroundColor;
one("#theme").click();
seen.isThemed = getComputedStyle(document.body).backgroundColor !== light;
document.title = encodeURIComponent(JSON.stringify(seen));
</script>"""
LISTENER = "<script>const errors = []; onerror = (text) => errors.push(text); alert = onerror;</script>"


@pytest.fixture(scope="module")
def result():
    found = il.check(hostile_model(), {"x": LARGE}, dtype="float16")
    (given,) = found.inputs
    fillers = [
        replace(given, name=f"filler {number}", statistics=replace(given.statistics, maximum=number * 100.0))
        for number in range(FILLERS)
    ]
    return replace(found, model=HOSTILE[0], nodes=(*found.nodes, *fillers))


def test_the_page_refers_to_nothing_and_names_add_no_markup(result):
    def tags(page):
        found, parser = [], HTMLParser()
        parser.handle_starttag = lambda *tag: found.append(tag)
        parser.feed(page)
        return found

    page = result.to_html()
    empty = replace(result, model="", inputs=(), nodes=(), outputs=(), faults=(), remarks=()).to_html()
    assert page.isascii() and tags(page) == tags(empty)
    assert not re.search(r"https?:|\b(src|href)=|url\(|@import", page)
    data = json.loads(re.search('"application/json">(.*?)</script>', page)[1])
    assert [each["name"] for each in data["nodes"][:5]] == HOSTILE


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_in_a_browser(result, tmp_path):
    page = tmp_path / "report.html"
    page.write_text(result.to_html().replace("<body>", f"<body>{LISTENER}") + READER, "ascii")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", f"user-data-dir={tmp_path / 'profile'}"]
    flags += ["window-size=1400,1000", "dump-dom", *["no-sandbox"] * (getattr(os, "geteuid", object)() == 0)]
    command = ["chromium", *(f"--{each}" for each in flags), page.as_uri()]
    document = subprocess.run(command, capture_output=True, check=True, timeout=120, encoding="utf-8").stdout
    seen = json.loads(unquote(re.search("<title>(.*?)</title>", document)[1]))
    faults = seen.pop("faults")
    assert all(name in faults for name in SPELLED) and 10 < seen.pop("rows") < 200
    assert seen.pop("tip") in SPELLED
    assert seen == {
        "errors": [],
        "title": HOSTILE[0],
        "scripts": 4,
        "causes": SPELLED,
        "greatest": f"filler {FILLERS - 1}",
        "least": "filler 0",
        "found": ["filler 4321"],
        "isDimmed": True,
        "hostile": [HOSTILE[1]],
        "detail": HOSTILE[1],
        "chosen": HOSTILE[0],
        "isThemed": True,
    }
