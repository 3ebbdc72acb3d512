"""Each file's own test passes with other answers than the rules', as a table may give them."""

import functools
import gc
import os
import subprocess
import sys
from itertools import count
from pathlib import Path
from random import Random

import pytest

from kernelgen.core.paths import KERNEL_TESTS
from kernelgen.templates.package._support import card_table, launch, replay

PACKAGE = "kernelgen.templates.package"
FILES = [
    *("attention_kernel", "decoder_attention_kernel", "decoder_lora_kernel"),
    *("decoder_sequence_kernel", "experts_kernel", "layer_norm_kernel", "mixer_convolution_kernel"),
    *("mlp_activation_kernel", "mlp_matmul_kernels", "quantized_experts_kernel"),
    *("quantized_fp8_kernel", "quantized_nf4_kernel", "quantized_w4a16_kernel"),
    *("rms_norm_kernel", "rope_kernel"),
]


@pytest.fixture
def run_with(monkeypatch):
    """Runs a file's tests with `choose(candidates)` for each rule. Gives the most of those."""
    caches = []

    def run(file, choose):
        tests, counts = {}, []

        def look_up(rule, arguments):
            found = list(rule.candidates(**arguments))
            counts.append(len(found))
            return choose(found) if found else rule.decide(**arguments)

        source = (KERNEL_TESTS / f"test_{file}.py").read_text()
        exec(source.replace("from package.", f"from {PACKAGE}."), tests)
        caches[:] = caches or filter(is_a_cache, gc.get_objects())
        forget()
        monkeypatch.setattr(card_table, "look_up", look_up)
        for name, test in tests.items():
            if name.startswith("test_"):
                test()
        return max(counts)

    def is_a_cache(thing):
        return type(thing) is type(launch.overlaps) and thing.__module__.startswith(PACKAGE)

    def forget():
        for cache in caches:
            cache.cache_clear()

    monkeypatch.setattr(replay, "is_dispatch_observed", lambda: True)  # a tape keeps its settings
    yield run
    forget()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "file", ["mlp_matmul_kernels", "decoder_attention_kernel", "experts_kernel"]
)
def test_a_drawn_candidate_is_right(file, run_with):
    assert run_with(file, Random(0).choice) > 1


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES)
def test_every_candidate_is_right(file, run_with):
    def nth(index, found):
        return found[index % len(found)]

    for index in count():
        if index + 1 >= run_with(file, functools.partial(nth, index)):
            break
    assert index > 0


@pytest.mark.slow
def test_the_deepest_matmul_candidates_fit_the_card():
    command = [sys.executable, Path(__file__).with_name("largest_tiles.py")]
    free = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}).split()
    assert len(free) == 12 and min(map(int, free)) >= 0
