"""The weights that `--model` names give the stock logits too. Their outliers are not the twin's."""

from functools import partial

import psutil
import torch

from ...compare.quantised import dequantised
from ...compare.whole_model import compare, translate
from ...compat.quantisers import computing_in, fp8_anywhere
from ...model.feed import find_feed, placed
from ...plan.formats import stored_in
from ..harness.subject import Subject
from ..harness.verdict import Skipped, StockFailed, failing_as, summary

# With kernels, stock, and a copy of the stock model on its way to float64.
BYTES_A_PARAMETER = 4 + 4 + 12


@fp8_anywhere()
def run(subject: Subject) -> str:
    checkpoint = subject.source.checkpoint
    if not (subject.options.real_weights and checkpoint):
        raise Skipped("No real weights were named: give --model a Hub id or a checkpoint's folder.")
    models = subject.models
    models.kernel  # noqa: B018  (its failure is the better message)
    needed = BYTES_A_PARAMETER * sum(p.numel() for p in subject.skeleton.model.parameters())
    free = torch.cuda.mem_get_info()[0] if subject.gpu else psutil.virtual_memory().available
    if needed > free:
        raise Skipped(
            f"It needs {needed / 1e9:.2f} GB of memory, and {free / 1e9:.2f} GB are free."
        )

    name = subject.source.name
    subject.step(f"Loading {name}", timed=False)
    try:
        stock, loading = models.load_stock(checkpoint, output_loading_info=True)
    except StockFailed as error:
        raise Skipped(f"The weights of {name} can't be loaded. {error}") from None
    kernel = computing_in(models.load(checkpoint), torch.float32)
    stock = computing_in(stock, torch.float32)
    if (formats := stored_in(subject.source.config).formats) and subject.readers >= {*formats}:
        # Stock may round the inputs too, so its result is no bound on ours.
        method = stock.config.quantization_config.quant_method
        del stock
        stock = dequantised(partial(models.load_stock, checkpoint), method)
    # What the checkpoint lacks, such as a head, is drawn at random by each load.
    drawn = {k: v for k, v in stock.state_dict().items() if k in loading["missing_keys"]}
    kernel.load_state_dict(translate(kernel, stock, drawn), strict=False)

    def still_alive(*_: object) -> None:
        subject.step(f"{name}, prefill of 1x24 tokens, float32")

    for model in (kernel, stock):  # the time limit is for one layer, however many there are
        for path, module in model.named_modules():
            if path.rpartition(".")[2].isdigit():
                module.register_forward_pre_hook(still_alive)
    inputs = models.inputs(1, 24, media=False)
    if models.twin.feed.needs_media:  # the twin's are smaller than the true model takes
        inputs = placed(find_feed(stock).inputs(1, 24, subject.options.seed), stock)
    with failing_as("values that the twin doesn't have, or other widths.", subject.package):
        share = compare(kernel, stock, inputs)
    return subject.proved(summary(f"A prefill of {name} matches", share))
