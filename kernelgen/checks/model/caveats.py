"""The card states each limit that Transformers puts on this package. They are found by trial."""

import copy
import re
from collections.abc import Iterator

from kernels import Mode
from transformers.monkey_patching import get_patch_mapping

from ...compare.sites import layout_of
from ...compat import transformers as internals
from ...core.card import find_snippet
from ...loading.patching import LocalKernelConfig, isolated
from ..harness.models import projections
from ..harness.subject import Subject
from ..harness.verdict import Skipped, fail_on

Caveat = tuple[str, str]  # what happens, and words that show that a card has said so


def run(subject: Subject) -> str:
    found = [*_left_in_the_process(subject), *_in_the_model(subject)]
    if not found:
        return "There is nothing that the card has to warn of."
    if find_snippet(subject.package.card) is None:
        raise Skipped(" ".join(["No card shows this mapping. It should say:", *dict(found)]))
    prose = " ".join(re.sub(r"```.*?```", "", subject.package.card, flags=re.S).split())
    unsaid = {
        what: words for what, words in found if not re.search(words.replace(" ", "."), prose, re.I)
    }
    if unsaid and subject.package.is_builders:  # `push` puts a skipped check's reason on the card
        raise Skipped(" ".join(["CARD.md leaves out these limits:", *unsaid]))
    fail_on(
        [
            f"{what} The card never mentions {words.replace('|', ' or ')}."
            for what, words in unsaid.items()
        ],
        "a line is missing from the card's limits.",
    )
    return f"The card states each limit that stock Transformers sets here ({len(found)})."


def _left_in_the_process(subject: Subject) -> Iterator[Caveat]:
    models = subject.models
    models.kernel  # noqa: B018  (its failure is the better message)
    with isolated(subject.package.uses):
        before = copy.deepcopy(models.stock.can_record_outputs)
        config = LocalKernelConfig(subject.loadable, Mode.INFERENCE)
        model_class = subject.source.model_class
        model_class.from_pretrained(models.checkpoint, use_kernels=True, kernel_config=config)
        patched, rerouted = bool(get_patch_mapping()), models.stock.can_record_outputs != before
    if patched:
        yield "Models loaded later in the same process get these layers too.", "process"
    if rerouted:
        yield "Other models in the process lose their recorded outputs.", "output_hidden_states"


def _in_the_model(subject: Subject) -> Iterator[Caveat]:
    kernel, stock = subject.models.kernel, subject.models.stock
    if gone := projections(stock) - projections(kernel):
        yield "An adapter for the stock model's projections misses the moved ones.", "PEFT|LoRA"
        planned = [pattern.replace("*", r"\d+") for pattern in kernel.tp_plan or ()]
        if any(re.fullmatch(pattern, path) for pattern in planned for path in gone):
            yield "The moved projections aren't sharded by the model's plan.", "tensor parallel"

    fused = {type(m) for m in kernel.modules()} - {type(m) for m in stock.modules()}
    whole = internals.unsplit_class_names(kernel)
    if any(cls.__name__ not in whole and cls.__bases__[0].__name__ in whole for cls in fused):
        yield "`device_map` may split a fused layer between devices.", "split"
    if any(not isinstance(use.key, str) for use in subject.layers):
        yield "A fused model can't be pickled.", "pickle"
    if any(layout_of(layer) is None for layer in subject.layers.values()):
        yield "With the stock KernelConfig, a kernel with no Layout is off in train().", "train"
