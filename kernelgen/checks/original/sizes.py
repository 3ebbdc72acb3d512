"""Each kernel is right at the example's own sizes, or the sizes not tried are named."""

from ..harness.cases import LayerCase
from ..harness.examples import ExampleSubject
from ..harness.layer_trial import try_all
from ..harness.verdict import Skipped, some

_CAUSE = "a fixed block or loop that is too small for one of the example's sizes."


def run(subject: ExampleSubject) -> str:
    true = subject.true
    cases = ((pair, LayerCase(grad=pair.has_backward)) for pair in subject.at_true_sizes())
    is_any = any(sizes for by_name in true.values() for sizes in by_name.values())
    detail = try_all(subject, cases, _CAUSE) if is_any else ""
    untried = [
        f"{use.layer} is not proven at the example's {some(names)}."
        for use, by_name in true.items()
        if (names := [name for name, sizes in by_name.items() if sizes is None])
    ]
    if untried:
        advice = "A GPU, or --full, allows larger tensors." * subject.capped
        raise Skipped(" ".join([*untried, advice]).strip())
    together = all("" in by_name for by_name in true.values())
    return f"Every size of the example was tried{', one at a time' * (not together)}: {detail}"
