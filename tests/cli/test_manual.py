"""The manual agrees with the program: its flags, defaults, messages, links and examples."""

import functools
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest

from support.harness import ROOT, SMOLLM2, run

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
README = PAGES[ROOT / "README.md"]
# These pages speak of other programs' flags, or of ours only in passing.
NO_REFERENCE = ("README", "architecture", "extending", "migration", "performance", "testing", "troubleshooting")
REFERENCE = "\n".join(text for path, text in PAGES.items() if path.stem not in NO_REFERENCE)
FLAG = r"--[a-z][a-z0-9-]*"


@functools.cache
def subcommands():
    listed = run("--help").stdout.partition("Commands:\n")[2].partition("\n\n")[0]
    return [name for name in re.findall(r"^  (\S+)", listed, re.M) if name != "help"]


@functools.cache
def offered():
    """Returns each flag in any --help, with the numbers that are given as its default."""
    flags = {}
    for name in subcommands():
        for entry in re.split(r"\n(?= {2,6}(?:-\w, )?--)", run(name, "--help").stdout)[1:]:
            defaults = re.findall(r"\[default:\s+([\d.]+)\]", entry)
            flags.setdefault(re.search(FLAG, entry)[0], set()).update(defaults)
    return flags


def flags_in(text):
    return {
        flag.replace("[no-]", no) for flag in re.findall(r"--(?:\[no-\])?[a-z][a-z0-9-]*", text) for no in ("", "no-")
    }


def table_rows(text, first_heading):
    """Returns the rows of each table that starts with `first_heading`, keyed by their headings."""
    for table in re.findall(rf"^\| {first_heading} \|.*\n(?:\|.*\n)+", text, re.M):
        headings, _, *rows = ([cell.strip() for cell in re.split(r"(?<!\\)\|", line)] for line in table.splitlines())
        yield from (dict(zip(headings, row, strict=True)) for row in rows)


def source(*folders):
    return "\n".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.rs"))


def test_every_subcommand_and_flag_is_in_the_reference():
    assert {"serve", "generate"} < set(subcommands()) and len(offered()) > 50
    assert [name for name in subcommands() if not re.search(rf"pypto-serving \[?{name}\b", REFERENCE)] == []
    assert offered().keys() - flags_in(REFERENCE) == {"--help"} - flags_in(REFERENCE)


def test_every_flag_in_a_table_exists_and_has_the_default_of_its_help():
    rows = list(table_rows(REFERENCE, "Flag"))
    assert len(rows) > 40
    for row in rows:
        for flag in flags_in(row["Flag"]):
            if flag not in offered():
                assert not re.search("unexpected argument|not offered", run(flag).stderr), flag
            elif offered()[flag] and "Default" in row:
                assert offered()[flag] & set(re.findall(r"\d+(?:\.\d+)*", row["Default"])), row


def anchors(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_paths_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{target}#{anchor}"
    for path in re.findall(r"`((?:deploy|kernels|proto|router|scripts|tests|worker)/[\w./*-]*)[` ]", PAGES[page]):
        assert path == "tests/bench_serving.py" or list(ROOT.glob(path)), path
    assert page.name == "README.md" or f"(docs/{page.name})" in README


def test_troubleshooting_has_each_error_code_and_quotes_only_real_messages():
    page = PAGES[ROOT / "docs/troubleshooting.md"]
    codes = re.findall(r'[sS]ome\("([a-z]+(?:_[a-z]+)+)"\)', (ROOT / "router/src/api/output/error.rs").read_text())
    assert codes and {f"`{code}`" for code in codes} == {row["`code`"] for row in table_rows(page, "Status")} - {""}
    program = source("src", "common", "kernels/src", "router", "worker")
    for row in table_rows(page, "The log says"):
        assert [quote for quote in re.findall("`(.*?)`", row["The log says"]) if quote not in program] == []
    known = set(re.findall(r"-?\d+", source("kernels/src/ascend/cann", "kernels/src/simpler").replace("_", "")))
    assert {code for row in table_rows(page, "Code") for code in re.findall(r"-?\d+", row["Code"])} <= known


def assert_the_example_chats(port):
    example = re.search(r"```python\n(.*?)```", README, re.S)[1].replace(":8000", f":{port}")
    env = os.environ | {"no_proxy": "127.0.0.1"}
    assert "Paris" in subprocess.check_output([sys.executable, "-c", example], env=env, text=True)


def first_command():
    return shlex.split(re.search(r"^    (cargo run .*)", README, re.M)[1])


def test_the_readmes_example_chats_with_the_readmes_model(smollm2):
    assert first_command()[-3:] == ["--", "--model", SMOLLM2]
    assert_the_example_chats(smollm2.port)


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_the_readme_works_from_a_fresh_clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
    env = {name: value for name, value in os.environ.items() if name != "CARGO_TARGET_DIR"}
    options = {"cwd": tmp_path, "env": env, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([*first_command(), "--port", "0"], **options) as server:
        try:
            log = ""
            while "Application startup complete" not in log:
                assert (line := server.stderr.readline()), log
                log += line
            assert_the_example_chats(re.search(r"Listening on http://\S+:(\d+)", log)[1])
        finally:
            os.killpg(server.pid, signal.SIGKILL)
