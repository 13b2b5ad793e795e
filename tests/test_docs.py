"""The manual's commands are complete, and its links lead somewhere. `make test-docs` runs them."""

import re
import shlex

import pytest

from hf_hybrid_spec.cli.main import parser
from tests.manual.run import PAGES, ROOT, blocks

pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(page):
    for code in (block.code for block in blocks(page) if block.language == "sh"):
        for line in code.replace("\\\n", " ").splitlines():
            if words := shlex.split(line, comments=True):
                yield words


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@pages
def test_commands_are_complete(page):
    targets = re.findall(r"^([\w -]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for program, *words in commands(page):
        assert not [word for word in words if re.fullmatch(r"[A-Z_]+|[\d.]+[MB]", word)]
        if program == "hf-hybrid-spec" and "--help" not in words:
            parser().parse_args(["1" if word.startswith("$") else word for word in words])
        elif program == "make":
            assert words[0] in " ".join(targets).split()
        elif program == "python" and words[0].endswith(".py"):
            script = (ROOT / words[0]).read_text()
            assert all(f'"{word}"' in script for word in words if word.startswith("--"))


@pages
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), (path, anchor)


@pages
def test_no_block_escapes_the_run_for_want_of_a_language(page):
    assert {block.language for block in blocks(page)} <= {"python", "sh", "json", "text"}


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
