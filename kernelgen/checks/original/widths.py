"""Each size of the example in turn takes awkward values, and the batch is empty."""

from collections.abc import Iterator

from ..harness.cases import LayerCase
from ..harness.examples import ExampleSubject
from ..harness.layer_trial import try_all
from ..harness.pairs import Pair

_CAUSE = "a mask or a block size that assumes a friendly size."


def run(subject: ExampleSubject) -> str:
    subject.pairs  # noqa: B018  (its failure is the better message)
    return try_all(subject, _cases(subject), _CAUSE)


def _cases(subject: ExampleSubject) -> Iterator[tuple[Pair, LayerCase]]:
    for pair in subject.pairs:
        yield from ((pair, LayerCase((1, 0), grad=grad)) for grad in (False, True))
    for pair in subject.at_awkward_sizes():
        # At width one a norm's gradient is nothing but rounding.
        yield pair, LayerCase(grad=pair.has_backward and not pair.note.startswith("1 "))
