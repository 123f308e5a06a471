"""Read a report's HTML, and measure its layout in Chromium."""

import base64
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def saved_charts(html):
    return [base64.b64decode(data).decode() for data in re.findall(r'href="data:image/svg\+xml;base64,([^"]+)"', html)]


# A report has no script of its own, so a page around it does the measuring.
_PROBE = """<script>onload = () => {
const box = mark => mark.getBoundingClientRect();
const leaves = (a, b) => a.left < b.left - 1 || a.right > b.right + 1 || a.top < b.top - 1 || a.bottom > b.bottom + 1;
const cross = (a, b) => a.left < b.right && b.left < a.right && a.top + 1 < b.bottom && b.top + 1 < a.bottom;
const measure = ({contentDocument: page, contentWindow: view}) => {
  const all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const verdict = page.getElementById('verdict');
  const spill = all('.tile, #verdict, .notices span, .advice b').filter(it => it.scrollWidth > it.clientWidth + 1);
  return {
    overflow: verdict ? page.documentElement.scrollWidth - page.documentElement.clientWidth : 0,
    fetched: view.performance.getEntriesByType('resource').length,
    active: all('script, img').length,
    verdict_first: !verdict || view.getComputedStyle(verdict).borderLeftWidth == '5px' && box(verdict).top < 600,
    outside: all('figure > svg text, figure > svg circle')
      .filter(mark => leaves(box(mark), box(mark.closest('svg')))).concat(spill).map(mark => mark.textContent),
    overprinted: all('svg').flatMap(svg => {
      const texts = all('text', svg);
      return texts.flatMap((a, i) => texts.slice(0, i).filter(b => cross(box(a), box(b)))
        .map(b => `${a.textContent} / ${b.textContent}`));
    }),
  };
};
const frames = [...document.querySelectorAll('iframe')];
document.documentElement.textContent = JSON.stringify(Object.fromEntries(frames.map(f => [f.name, measure(f)])));
}</script>"""
_SOUND = {"overflow": 0, "fetched": 0, "active": 0, "verdict_first": True, "outside": [], "overprinted": []}


def assert_sound(pages, folder):
    """Check the pages on a phone and a desktop, and their saved charts: no text overprints or leaves its box."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    frames = {}
    for name, html in pages.items():
        (folder / f"{name}.html").write_text(html)
        frames |= {f"{name}-{width}": f'src="{name}.html" width="{width}"' for width in (375, 1280)}
    saved = "".join(f"<figure>{svg}</figure>" for html in pages.values() for svg in saved_charts(html))
    (folder / "saved.html").write_text(f'<meta charset="utf-8">{saved}')
    frames["saved"] = 'src="saved.html" width="1280"'
    probe = folder / "probe.html"
    probe.write_text(
        _PROBE + "".join(f'<iframe name="{n}" {rest} height="900"></iframe>' for n, rest in frames.items())
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'profile'}"]
    shown = subprocess.run([*command, probe.as_uri()], capture_output=True, text=True, timeout=120)
    assert json.loads(Page(shown.stdout).text) == dict.fromkeys(frames, _SOUND)
