from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.conversion_mapping import WeightRenaming

from kernelgen.plan.rules import for_class
from kernelgen.plan.spec import Rule

RENAME = [Rule(("weight",), "scale")]
names = st.lists(st.sampled_from(["norm", "ln", "q", "post", "proj"]), min_size=1, max_size=2)
paths = st.tuples(st.sampled_from(["attn", "mlp", "tower"]), names.map("_".join))


def facts_of(layout):
    model = nn.ModuleDict({parent: nn.Module() for parent, _ in layout})
    for (parent, name), is_norm in layout.items():
        setattr(model[parent], name, nn.RMSNorm(2) if is_norm else nn.Linear(2, 2))
    norms = [".".join(path) for path, is_norm in layout.items() if is_norm]
    return facts_with(model, norms)


def facts_with(model, norms):
    return SimpleNamespace(
        skeleton=SimpleNamespace(model=model),
        modules=dict(model.named_modules()),
        paths_by_class={nn.RMSNorm: norms},
    )


@given(st.dictionaries(paths, st.booleans(), min_size=1).filter(lambda d: any(d.values())))
def test_rules_rename_every_norm_and_nothing_else(layout):
    facts = facts_of(layout)
    rules = for_class(facts, nn.RMSNorm, RENAME)
    for key in facts.skeleton.model.state_dict():
        found = key
        for rule in rules:
            found, _ = WeightRenaming(rule.sources[0], rule.target).rename_source_key(found)
        owner = key.rpartition(".")[0]
        assert found == (f"{owner}.scale" if owner in facts.paths_by_class[nn.RMSNorm] else key)


def test_the_broadest_rule_that_is_right_wins():
    layout = {("attn", "q_norm"): True, ("mlp", "layernorm"): True}
    assert for_class(facts_of(layout), nn.RMSNorm, RENAME) == (
        Rule(("norm.weight",), "norm.scale"),
    )


def test_there_is_no_rule_for_a_norm_known_only_by_its_index():
    model = nn.ModuleDict({"head": nn.Sequential(nn.Linear(2, 2), nn.RMSNorm(2))})
    assert for_class(facts_with(model, ["head.1"]), nn.RMSNorm, RENAME) is None
