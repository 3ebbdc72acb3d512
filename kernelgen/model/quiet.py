"""Building and running throwaway models, with no warnings and no change to the random state."""

import copy
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the warnings of libraries, which are about models that the user never sees."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed the CPU's generator for the block, then put back every generator that models use."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed GPUs too
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def on_meta(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """The model with shapes but no storage."""
    with quietly(), own_randomness(0), torch.device("meta"):
        return model_class(copy.deepcopy(config))  # some models edit their config
