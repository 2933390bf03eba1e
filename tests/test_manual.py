"""The manual's links lead somewhere, and the commands, flags and make targets that it shows exist."""

import contextlib
import io
import re
import shlex
import tomllib
from functools import cache

import pytest

from server.args.foreign import FOREIGN_FLAGS
from server.cli.main import COMMANDS, main
from tests.support.servers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--?[A-Za-z][\w-]*")
LLAMA_SERVERS = {name for flag in FOREIGN_FLAGS for name in flag.flags}
# Of pip and Docker.
OTHER_PROGRAMS = {"--find-links", "--no-cache-dir"}


def text_of(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", text_of(page))


def links(page):
    return re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "code", prose(page)))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


def code(page):
    """Each piece of code in a sentence, and each line of a shell block."""
    blocks = (body.replace("\\\n", " ") for language, body in FENCE.findall(text_of(page)) if language == "sh")
    return re.findall(r"`([^`]+)`", prose(page)) + [line for block in blocks for line in block.splitlines()]


def printed_by(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main(list(words))
    return printed.getvalue()


def help_of(*command):
    short = printed_by(*command, "--help")
    return printed_by(*command, "--help-all") if "--help-all" in short else short


@cache
def commands():
    """The flags of each command, by its words."""
    benchmarks = re.findall(r"^    (\w+)", help_of("bench"), re.MULTILINE)
    every = [(name,) for name in COMMANDS] + [("bench", name) for name in benchmarks]
    # An option's line starts with its flags. Its description may name those of other commands.
    heads = {words: re.findall(r"^  (-\S+(?: \S+)*)", help_of(*words), re.MULTILINE) for words in every}
    flags = {words: set(FLAG.findall(" ".join(lines))) for words, lines in heads.items()}
    return flags | {("serve",): flags["serve",] | LLAMA_SERVERS}


def command_lines(page):
    for piece in code(page):
        piece = re.sub(r'make serve ARGS="(.*?)"', r"forerun serve \1", piece)
        for found in re.finditer(r"(?:^|\| |\$\(|bin/|=\S+ )forerun ([^|>&#)]+)", piece):
            yield shlex.split(found[1])


@every_page
def test_links_lead_somewhere(page):
    broken = [link for link in links(page) if not leads_somewhere(page.parent / (link[0] or page.name), link[1])]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {ROOT / path for path, _ in links(ROOT / "README.md")} == set()


def test_pages_that_the_code_names_exist():
    folders = ("server", "speculative", "scripts", "configs", "tests")
    kinds = {".py", ".js", ".sh", ".toml", ".yaml", ".env"}
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in kinds]
    named = {
        found
        for path in (ROOT / "Makefile", ROOT / "Dockerfile", *files)
        for found in re.findall(r"(docs/[\w-]+\.md)(?:#([\w-]+))?", text_of(path))
    }
    assert ("docs/settings.md", "") in named
    assert [each for each in named if not leads_somewhere(ROOT / each[0], each[1])] == []


def test_each_command_takes_the_flags_that_it_is_shown_with():
    lines = [(page.name, words) for page in PAGES for words in command_lines(page)]
    unknown = []
    for page, words in lines:
        command = tuple(words[: 2 if words[0] == "bench" else 1])
        flags = {word.partition("=")[0] for word in words if FLAG.match(word)}
        if command not in commands() or flags - commands()[command]:
            unknown.append((page, command, flags - commands().get(command, set())))
    assert len(lines) > len(PAGES)
    assert unknown == []


@every_page
def test_flags_and_make_targets_exist(page):
    flags = {flag for piece in code(page) if piece.startswith("--") for flag in FLAG.findall(piece)}
    # The settings page is generated, and shows the forms of a flag with made-up ones.
    if page.name != "settings.md":
        assert flags - OTHER_PROGRAMS.union(*commands().values()) == set()
    targets = {target for piece in code(page) for target in re.findall(r"^make ([a-z][\w-]*)", piece)}
    assert targets - set(re.findall(r"^([\w-]+):", text_of(ROOT / "Makefile"), re.MULTILINE)) == set()


def test_each_chosen_difference_from_llama_server_is_stated():
    choices = tomllib.loads(text_of(ROOT / "tests/slow/peer/differences.toml"))["choice"]
    places = [choice["manual"] for choice in choices]
    assert [words for page, words in places if words not in " ".join(text_of(ROOT / "docs" / page).split())] == []
