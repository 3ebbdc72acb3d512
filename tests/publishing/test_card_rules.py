"""What a card may say: its licence, and the arguments of its KernelConfig."""

import tomllib
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from tiny_package import look

from kernelgen.checks.package.card import snippet_problems
from kernelgen.core.card import find_snippet
from kernelgen.hub.licenses import HUB_LICENSES, card_license
from kernelgen.render import Settings, render_tree


@pytest.mark.parametrize(
    ("spdx", "expected"),
    [
        (" Apache-2.0", ["apache-2.0"]),
        ("GPL-3.0-only", ["gpl-3.0"]),
        ("agpl-3.0-OR-LATER", ["agpl-3.0"]),
        ("LGPL-2.1+", ["lgpl-2.1"]),
        ("LGPL-2.0-only", ["lgpl"]),
        ("GFDL-1.3-no-invariants-only", ["gfdl"]),
        ("ODbL-1.0", ["odbl"]),
        ("openrail++", ["openrail++"]),
        ("0BSD", ["other", "0bsd"]),
        ("(MIT OR Apache-2.0)", ["other", "mit-or-apache-2.0"]),
        (
            "GPL-2.0-only WITH Classpath-exception-2.0",
            ["other", "gpl-2.0-only-with-classpath-exception-2.0"],
        ),
    ],
)
def test_a_licence_gets_a_name_that_the_hub_takes(old, spdx, expected):
    files = render_tree(Settings("mine", "triton", "llama", "", "", spdx))
    _, front_matter, _ = files["CARD.md"].decode().split("---\n")
    assert [v for k, v in yaml.safe_load(front_matter).items() if "license" in k] == expected
    assert tomllib.loads(files["build.toml"].decode())["general"]["license"] == spdx
    card = f"---\n{front_matter}---\n{old.card.split('---', 2)[2]}"
    look(replace(old, card=card))  # which raises if the Hub refuses the card


@given(st.text('GPLmit-3.0+ ("\n:é'))
def test_any_text_gives_a_licence_that_the_hub_has(text):
    assert yaml.safe_load(card_license(text))["license"] in HUB_LICENSES


def problems(card, is_project=True):
    return " ".join(snippet_problems(card, find_snippet(card), is_project))


@pytest.mark.parametrize(
    ("was", "now", "problem", "for_anyone"),
    [
        ("inherit_mapping=False", "inherit_mapping=False, mode=1", "no argument mode", True),
        ("inherit_mapping=False", "True, False", "use_local_kernel", True),
        ("inherit_mapping=False,", "", "Without inherit_mapping=False", False),
        ('"version": 1', '"version": 1, "branch": "dev"', "option 'branch'", True),
        ('"version": 1', '"version": "1"', "must be of type int", True),
        ('"version": 1', '"revision": "dev"', "names a revision", False),
        ('"RMSNorm": (', '"RMSNorm": {"gpu": "a/b:Norm"}, "B": (', "device 'gpu'", True),
        ('"RMSNorm": (', '"RMSNorm": {"cuda": "a/b:N", "xpu": "a/b:M"}, "B": (', "one dev", True),
        ("\n)\n```", '\n)\n```\n```python\nKernelConfig({"A": "a/b:C"})\n```', "a second", False),
    ],
)
def test_what_the_checks_would_ignore_in_a_snippet_is_named(old, was, now, problem, for_anyone):
    assert was in old.card and not problems(old.card)
    card = old.card.replace(was, now)
    assert problem in problems(card) and (problem in problems(card, False)) == for_anyone
