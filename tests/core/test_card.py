import ast
import tomllib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kernelgen import UsageError
from kernelgen.core.card import Use, parse_use, quoted, read_uses, with_repo, write_snippet

layers = st.from_regex(r"[A-Z][A-Za-z]{1,8}", fullmatch=True)
paths = st.from_regex(r"[a-z]{1,5}\.\*\.[a-z_]{1,8}", fullmatch=True)
keys = layers | st.lists(st.tuples(layers, paths), min_size=1, max_size=3).map(tuple)
uses = st.lists(st.builds(Use, keys, layers), min_size=1, max_size=3, unique_by=lambda u: u.key)


def card(uses, model="a/b", repo_id="your-name/x", version=1):
    code = write_snippet(
        uses, repo_id=repo_id, version=version, model=model, auto_class="AutoModel"
    )
    return f"Intro\n\n```python\n{code}```\n"


@given(uses.map(tuple), st.text())
def test_a_snippet_reads_back_whatever_the_model_is_called(uses, model):
    assert read_uses(card(uses, model)) == uses


@given(uses.map(tuple), st.integers(1, 99))
def test_pointing_at_a_repo_changes_nothing_else(uses, version):
    assert with_repo(card(uses), "me/fast", version) == card(uses, "a/b", "me/fast", version)


@given(st.text())
def test_quoted_text_stays_text_in_three_languages(text):
    literal = quoted(text)
    assert ast.literal_eval(literal) == tomllib.loads(f"a = {literal}")["a"] == text
    assert yaml.safe_load(literal) == text


def test_a_registered_class_reads_back():
    uses = (Use("LayerNorm", "Fast", register="torch.nn.LayerNorm"),)
    assert read_uses(card(uses)) == uses


def test_a_mapping_that_would_have_to_run_is_refused():
    with pytest.raises(UsageError, match="literal"):
        read_uses("```python\nKernelConfig(make_mapping())\n```")


def test_use_takes_a_class_or_selectors():
    assert parse_use(" RMSNorm = Fast ") == Use("RMSNorm", "Fast")
    assert parse_use("A:m.*.a, B:m.*.b=Fast") == Use((("A", "m.*.a"), ("B", "m.*.b")), "Fast")
    with pytest.raises(UsageError):
        parse_use("RMSNorm")
