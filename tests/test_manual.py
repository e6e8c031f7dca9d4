"""The manual's links lead somewhere, and its commands are ones that patchkit takes."""

import itertools
import re

import click
import pytest

from patchkit.cli.main import COMMANDS, main
from tests.support.manual import PAGES, ROOT, blocks, commands

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def leads_somewhere(folder, link, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    if not target.exists() or not anchor:
        return target.exists()
    titles = re.findall(r"(?m)^#+ (.*)", prose(target))
    return anchor in (re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)


@each_page
def test_every_link_leads_to_a_page_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page.parent, link, page)] == []


def test_code_names_only_pages_that_exist():
    folders = ("patchkit", "patches", "kernels", "gpu_kit")
    sources = (file for name in folders for file in (ROOT / name).rglob("*.py"))
    links = {link for file in sources for link in re.findall(r"docs/[\w.-]+md", file.read_text())}
    assert links and [link for link in links if not leads_somewhere(ROOT, link)] == []


def test_the_readme_lists_every_page_and_the_manual_every_command():
    readme, table = (ROOT / "README.md").read_text(), (ROOT / "docs/commands.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
    assert [name for name in COMMANDS if not re.search(rf"`{name}[ `]", table)] == []


@each_page
def test_every_example_has_options_that_its_command_takes(page):
    for words in (words for block in blocks(page) for words in commands(block)):
        if words[0].endswith("patchkit"):
            words = words[3:] if words[1] == "-C" else words[1:]
            name, *rest = itertools.takewhile(lambda word: word not in ("|", ">", "&&"), words)
            command = main.get_command(context := click.Context(main), name)
            assert command, name
            command.make_parser(
                click.Context(command, context, **command.context_settings)
            ).parse_args(rest)


def test_nothing_tells_users_to_install_patchkit_by_name():
    """The project is not on PyPI, so that name would be a stranger's package."""
    files = [*PAGES, *(ROOT / "patchkit").rglob("*.py")]
    by_name = re.compile(r"""(pipx?|tool) install\s+['"`]*(sglang-)?patchkit""")
    assert [file for file in files if by_name.search(file.read_text())] == []
