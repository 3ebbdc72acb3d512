import re
from pathlib import Path

from faults import FAULTS
from hypothesis import given
from hypothesis import strategies as st

from kernelgen.checks import catalog

ALL = catalog.DEFAULT + catalog.OPTIONAL


def test_every_file_is_a_check_and_every_check_a_file():
    for group, names in catalog.GROUPS.items():
        files = Path(catalog.__file__).with_name(group).glob("[!_]*.py")
        assert {file.stem.replace("_", "-") for file in files} == set(names)


def test_the_docs_list_every_check():
    page = (Path(__file__).parents[2] / "docs/checks.md").read_text()
    first_cells = " ".join(re.findall(r"^\|([^|]*)\|", page, re.M))
    assert [name for name in ALL if f"`{name}`" not in first_cells] == []


def test_every_check_has_a_fault_that_it_finds():
    elsewhere = {"digest", "real-weights"}  # no edit of a project's sources reaches these alone
    elsewhere |= {"loss", "loss-sizes"}  # planted in training/test_fused_loss_recipe.py
    elsewhere |= {"routing"}  # in experts/test_experts_recipe.py
    elsewhere |= {"quantized"}  # in training/test_quantized.py
    assert {fault.check for fault in FAULTS} | elsewhere >= set(catalog.DEFAULT)


@given(st.lists(st.sampled_from(ALL), min_size=1), st.sampled_from([",", " , ", " "]))
def test_names_as_people_type_them_come_out_in_running_order(names, between):
    typed = between.join(names).upper().replace("-", "_")
    assert catalog.select([typed]) == tuple(name for name in ALL if name in names)


def test_groups_and_additions():
    assert catalog.select() == catalog.DEFAULT
    assert catalog.select(["layer"], ["save"]) == ("save", *catalog.GROUPS["layer"])
