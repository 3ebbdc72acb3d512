"""The commands, flags, functions and arguments that the docs show are there: programs use them."""

import inspect
import re
from pathlib import Path

import typer

import kernelgen
from kernelgen.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/model-types.md"}  # a script's
DOCS = "\n".join(page.read_text() for page in sorted(PAGES))
MAIN = typer.main.get_command(app)
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)
SPANS = re.findall(r"`([^`]+)`", BLOCK.sub("", DOCS))
SHELL = "".join(code for kind, code in BLOCK.findall(DOCS) if kind == "sh").replace("\\\n", "")


def flags_of(command):
    options = [*command.params, *MAIN.params]
    return {"--help", *(flag for o in options for flag in (*o.opts, *o.secondary_opts))}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def test_each_command_takes_the_flags_that_it_is_shown_with():
    shown = re.findall(r"(?:^|&& )kernelgen ([a-z]+)(.*)", "\n".join([SHELL, *SPANS]), re.M)
    assert {name for name, _ in shown} == set(MAIN.commands)
    for name, rest in shown:
        assert flags_in(rest) <= flags_of(MAIN.commands[name]), f"kernelgen {name}{rest}"


def test_a_flag_that_is_shown_alone_belongs_to_some_command():
    shown = flags_in(" ".join(span for span in SPANS if span.startswith("--")))
    assert shown
    assert shown - set().union(*map(flags_of, MAIN.commands.values())) == set()


def test_each_command_is_a_function_and_the_docs_name_the_whole_api():
    assert set(MAIN.commands) <= set(kernelgen.__all__)
    for name in kernelgen.__all__:
        assert callable(getattr(kernelgen, name))
        assert name in SPANS or f"kernelgen.{name}" in DOCS


def test_each_function_takes_the_keywords_that_it_is_shown_with():
    shown = re.findall(r"\bkernelgen\.(\w+)\((.*?)\)", DOCS, re.S)
    assert shown
    for name, arguments in shown:
        keywords = dict.fromkeys(re.findall(r"(\w+)=", arguments))
        inspect.signature(getattr(kernelgen, name)).bind_partial(**keywords)
