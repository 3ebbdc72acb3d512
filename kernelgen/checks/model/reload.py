"""A second model in one process, such as a reference model, gets the weights that the first did."""

from ..harness.subject import Subject
from ..harness.tensors import same_bits
from ..harness.verdict import Failed, some

_CAUSE = (
    "each load registers conversion_mapping again, and a rule matches its own result. Give it a "
    "target that doesn't contain its source."
)


def run(subject: Subject) -> str:
    expected = subject.models.kernel.state_dict()
    subject.step("Loading the twin twice in a row")
    try:
        found = subject.models.load_twice().state_dict()
    except Failed as failure:
        failure.cause = _CAUSE
        raise
    if differing := [name for name in expected if not same_bits(found[name], expected[name])]:
        raise Failed(f"At the second load, {some(differing)} gets other values.", _CAUSE)
    return f"A second load gives the same {len(expected)} tensors."
