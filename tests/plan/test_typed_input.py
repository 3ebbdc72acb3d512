import keyword

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kernelgen import UsageError
from kernelgen.core.project import PACKAGE_NAME
from kernelgen.plan.names import class_name, module_name, package_name
from kernelgen.plan.selectors import parse_selector
from kernelgen.plan.transforms import parse_merges, parse_renames
from kernelgen.recipes.catalog import find_recipe

words = st.from_regex(r"[a-z][a-z_]{2,7}x", fullmatch=True)
gaps = st.sampled_from(["", " ", "  ", "\t"])


@pytest.mark.parametrize("typed", ["rmsnorm", "RMSNorm", "rms_norm", " rms-norm "])
def test_every_spelling_names_the_recipe(typed):
    assert find_recipe(typed).name == "rmsnorm"


@pytest.mark.parametrize("typed", ["my-op", "my_op", "MyOp", " My Op "])
def test_every_spelling_names_the_same_kernel(typed):
    assert (package_name(typed), module_name(typed), class_name(typed)) == (
        "my-op",
        "my_op",
        "MyOp",
    )


@given(st.text(max_size=12))
@example("False")
@example("class")
def test_a_name_is_refused_or_safe_everywhere(typed):
    try:
        package, module, cls = package_name(typed), module_name(typed), class_name(typed)
    except UsageError:
        return
    assert PACKAGE_NAME.fullmatch(package)
    assert all(name.isidentifier() and not keyword.iskeyword(name) for name in (module, cls))


@given(st.lists(words, min_size=2, max_size=4), st.integers(0, 99), gaps, st.data())
def test_any_ending_of_a_path_selects_it(parts, index, gap, data):
    *parents, leaf = parts
    pattern = ".".join([*parents, "*", leaf])
    typed = [*parents, data.draw(st.sampled_from(["*", str(index)])), leaf]
    typed = ".".join(typed[data.draw(st.integers(0, len(typed) - 1)) :])
    selector = parse_selector(f"{gap}MLP{gap}:{gap}{typed.upper()}{gap}")
    assert selector.class_name == "MLP"
    assert selector.matches(pattern)
    assert not selector.matches(pattern + "s")


def test_an_index_in_brackets_is_one_layer():
    selector = parse_selector("model.layers[3].mlp")
    assert (str(selector), selector.names_one_layer) == ("model.layers.*.mlp", True)


@pytest.mark.parametrize("typed", ["", "MLP:", "a:b:c", "MLP:*.", "MLP:layers.*", "MLP:(mlp)"])
def test_a_malformed_selector_shows_an_example(typed):
    with pytest.raises(UsageError, match="For example"):
        parse_selector(typed)


@given(st.lists(words, min_size=3, max_size=5, unique=True), gaps)
def test_transformations_ignore_spaces(names, gap):
    *parts, merged = names
    assert parse_merges([f"{gap}{f'{gap},{gap}'.join(parts)}{gap}={gap}{merged}"]) == {
        merged: tuple(parts)
    }
    assert parse_renames([f"{parts[0]}{gap}={gap}{merged}{gap}"]) == {parts[0]: merged}


@pytest.mark.parametrize("typed", ["a", "a=", "a=b=c", "a=class", "a=b; import os", "a,b=c"])
def test_a_malformed_rename_is_refused(typed):
    with pytest.raises(UsageError):
        parse_renames([typed])
