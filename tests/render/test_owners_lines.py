"""Adding a kernel leaves every line that the owner wrote in the card and in layers.py."""

import pytest

from kernelgen import UsageError
from kernelgen.core.card import Use, find_snippet, read_uses
from kernelgen.render import Settings
from kernelgen.render.markdown import add_items
from kernelgen.render.python import merge_layers
from kernelgen.render.snippet import with_uses

SETTINGS = Settings("fast", "triton", "a/b", "", "", "MIT")
NORM = Use("RMSNorm", "Norm")
FUSION = Use((("A", "m.*.a"), ("B", "m.*.b")), "Fused")
REGISTERED = Use("LayerNorm", "Ln", register="torch.nn.LayerNorm")


def card_with(*uses, card="```python\nKernelConfig({})\n```\n", **general):
    return with_uses(card, uses, {"version": 1, **general}, SETTINGS, "AutoModel")


@pytest.mark.parametrize("uses", [(FUSION, NORM), (NORM, FUSION), (FUSION, NORM, REGISTERED)])
def test_adding_in_steps_gives_the_same_snippet_as_adding_at_once(uses):
    assert card_with(*uses, card=card_with(NORM)) == card_with(*uses)


def test_the_owners_lines_in_the_snippet_stay():
    card = (
        card_with(NORM)
        .replace('"a/b",', '"mine/tuned",\n    dtype="bfloat16",  # é')
        .replace('        "RMSNorm"', '        # the norm, é\n        "RMSNorm"')
        .replace('"cuda",\n)\n', '"cuda",\n)\nprint(model)\n')
        .replace("your-name/fast", "me/fast")
    )
    added = card_with(FUSION, NORM, REGISTERED, card=card)
    assert read_uses(added) == (FUSION, NORM, REGISTERED)
    remaining = iter(added.splitlines())
    assert all(line in remaining for line in card.splitlines())
    assert '# the norm, é\n        "RMSNorm"' in added
    assert added.count("me/fast:") == 3


@pytest.mark.parametrize("uses", [(FUSION, NORM), (NORM, FUSION)])
@pytest.mark.parametrize("end", ["", ",", "  # a, b\n"])
def test_a_mapping_in_the_owners_style_takes_an_entry(uses, end):
    card = f'```py\né = KernelConfig(kernel_mapping={{"RMSNorm": "me/x:Norm"{end}}})\n```\n'
    assert read_uses(card_with(*uses, card=card)) == uses


def test_the_placeholder_gives_way_to_the_projects_repo():
    card = card_with(FUSION, NORM, card=card_with(NORM), version=2, hub={"repo-id": "me/x"})
    assert find_snippet(card).count("me/x:") == find_snippet(card).count('"version": 2') == 2


def test_the_same_text_outside_the_snippet_stays():
    card = card_with(NORM, card="KernelConfig({})\n```python\nKernelConfig({})\n```\n")
    assert card.startswith("KernelConfig({})\n")
    assert read_uses(card) == (NORM,)


def test_an_item_never_lands_in_a_code_block():
    page = "## Limits\n\n```sh\n## a comment\n```\n\n## Thanks\n"
    assert add_items(page, "Limits", ["new"]) == page.replace("## Thanks", "- new\n\n## Thanks")


ADDITION = "import os\n\nfrom .b import b\n\nSIZE = 1\n\n\nclass New:\n    pass\n"


def test_imports_in_the_owners_order_stay_in_it():
    merged = merge_layers("import sys\nimport os\n", ADDITION, "fast")
    assert "import sys\nimport os\n" in merged
    assert merged.count("import os") == merged.count("from .b import b") == 1
    assert merged.endswith("SIZE = 1\n\n\nclass New:\n    pass\n")


@pytest.mark.parametrize("existing", ["class New: ...", "from x import New", "def b(): ..."])
def test_a_name_of_the_owners_is_never_shadowed(existing):
    with pytest.raises(UsageError, match="two things"):
        merge_layers(existing, ADDITION, "fast")
