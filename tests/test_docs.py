"""The links between the README, the changelog and the pages under docs/."""

import collections
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS]


def without_code_blocks(text):
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.MULTILINE | re.DOTALL)


def links(text):
    """The target of each relative link or image."""
    prose = re.sub(r"`[^`]*`", "code", without_code_blocks(text))
    targets = re.findall(r"\]\(([^)\s]+)", prose) + re.findall(r"^\[[^]]+\]: +(\S+)", prose, re.MULTILINE)
    return [target for target in targets if not urlsplit(target).scheme]


def anchors(text):
    """The anchors that GitHub gives a page's headings. One that repeats gets a number."""
    found, seen = set(), collections.Counter()
    for heading in re.findall(r"^#+ +(.*?) *$", without_code_blocks(text), re.MULTILINE):
        words = re.sub(r"\]\([^)]*\)", "", heading).lower()
        anchor = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def broken_links(page):
    broken = []
    for link in links(page.read_text()):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    assert not broken_links(page)


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked = {ROOT / link.partition("#")[0] for link in links(readme.read_text())}
    assert DOCS and not set(PAGES) - linked - {readme}


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "b.md").write_text("# `It's` here\n\n```sh\n# comment\n```\n")
    text = (
        "[a](b.md#its-here) [`b`](b.md#comment) [c](c.md) [d](#gone) `[e](e.md)` [f](https://example.com/f)"
    )
    (tmp_path / "a.md").write_text(text)
    assert broken_links(tmp_path / "a.md") == ["b.md#comment", "c.md", "#gone"]
