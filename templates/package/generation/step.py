"""One step of decoding at fixed addresses, and the steps that a model keeps between calls."""

import inspect
import threading
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from .cache import FixedCache, Room, bytes_needed, length_of, outline, require_plain
from .graph import Graphs, Uncapturable
from .watch import SCALARS

# Of the 256 MiB that may stay held between calls, the rest is for cuBLAS and for rounding.
MOST_BYTES, MOST_STEPS = 176 * 2**20, 4
LARGEST_KEPT = 128 * 2**20  # a step's cache, which leaves room for its logits and temporaries
AHEAD = 256  # tokens. A larger room needs a new capture, which takes as long as twenty steps
FEWEST_STEPS = 4  # that are worth a capture

Inputs = dict[str, Any]  # of the model's forward


class Step:
    """The model's forward on tensors of our own. `replay` is None until it has been captured."""

    def __init__(self, key: tuple, fixed: FixedCache, inputs: Inputs, mask: Optional[str]) -> None:
        self.key, self.fixed, self.mask = key, fixed, mask
        self.inputs = tree_map_only(Tensor, torch.empty_like, _others(inputs, mask))
        self.loaded: Inputs = {}  # the caller's values, as they were last copied in
        self.padding: Inputs = {}
        if mask is not None:  # (batch, room), in place of a mask that grows
            ids = inputs[mask.replace("attention_mask", "input_ids")]
            self.padding[mask] = ids.new_empty((len(ids), fixed.room.end))
        self.logits: Any = None  # (batch, 1, vocabulary)
        self.output_class: Any = None
        self.replay: Optional[Callable[[], None]] = None
        self.graphs: Optional[Graphs] = None
        self.nbytes, self.draws = 0, False

    def start(self, inputs: Inputs, length: int) -> None:
        self.cache, self.names = inputs["cache"], inputs.keys()
        for name, padded in self.padding.items():
            padded.zero_()
            padded[:, :length] = 1 if inputs.get(name) is None else inputs[name][:, :length]
        for name, own in self.inputs.items():
            for buffer, value in zip(tree_leaves(own), tree_leaves(inputs[name])):
                if isinstance(buffer, Tensor):
                    buffer.copy_(value)
        self.loaded = inputs
        self.fixed.borrow(self.cache, length)

    def load(self, inputs: Inputs) -> bool:
        """Copy in the next step's inputs. False if they don't follow from the last step's."""
        if inputs.keys() != self.names or inputs["cache"] is not self.cache:
            return False
        if not _covers(inputs, self.mask, self.fixed.length):
            return False
        buffers, values = [], []
        for name, own in self.inputs.items():
            value = inputs[name]
            if value is not self.loaded[name]:
                if type(value) is type(own) is Tensor and value.shape == own.shape:
                    buffers.append(own)
                    values.append(value)
                elif type(value) not in SCALARS or value != own:
                    return False
        torch._foreach_copy_(buffers, values)
        self.loaded = inputs
        return self.fixed.lender is not None

    def run(self, model: Any) -> None:
        """Without a graph, or into one."""
        self.fixed.begin_step()
        for padded in self.padding.values():
            padded.scatter_(1, self.fixed.counts[:1].expand(len(padded), 1), 1)
        outputs = model(**self.inputs, **self.padding, cache=self.fixed.cache)
        self.fixed.end_step()
        if self.logits is None:
            with torch.inference_mode(False):
                self.logits, self.output_class = torch.empty_like(outputs.logits), type(outputs)
            self.nbytes += self.logits.nbytes
        self.logits.copy_(outputs.logits)  # out of the pool, which the next graph overwrites

    def finish(self) -> None:
        self.fixed.give_back()
        self.cache, self.names, self.loaded = None, {}.keys(), {}


class Shelf:
    """A call takes its step off the shelf, so no other thread has the same one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.steps: list[Step] = []  # the last to be used is first
        self.graphs: Optional[Graphs] = None
        self.failures: list[tuple[tuple, str]] = []  # a step's key, and why it wasn't captured

    def take(self, model: Any, settings: Any, inputs: Inputs, most_steps: int) -> Step:
        """A step that is ready for these inputs. `settings` are those of a `Watch`."""
        cache, mask = inputs.get("cache"), _mask_name(model, inputs)
        require_plain(cache)
        length, stream = length_of(cache), Graphs.current_stream(model.device)
        if not _covers(inputs, mask, length):
            raise Uncapturable("its mask isn't one row of tokens for each sequence")
        key = _outline(_others(inputs, mask)), outline(cache), stream, settings
        with self.lock:
            step = self._take_kept(key, length, min(most_steps, AHEAD // 2))
            if self.graphs is None or self.graphs.stream != stream:
                self.graphs, self.steps = Graphs(stream), []
            graphs, reasons = self.graphs, [why for failed, why in self.failures if failed == key]
        if step is None:
            if len(reasons) > 1:  # once may be another thread's doing
                raise Uncapturable(reasons[-1])
            if most_steps < FEWEST_STEPS:
                raise Uncapturable("too few steps are left to repay a capture")
            room = _room(cache, length, most_steps)
            size = bytes_needed(cache, room) + sum(t.nbytes for t in _tensors(inputs))
            with torch.inference_mode(False):  # a later call may be in another mode
                fixed = FixedCache(cache, room, model.device, is_kept=size <= LARGEST_KEPT)
                step = Step(key, fixed, inputs, mask)
            step.graphs, step.nbytes = graphs, size
        try:
            step.start(inputs, length)
        except BaseException:
            step.finish()
            raise
        return step

    def _take_kept(self, key: tuple, length: int, steps: int) -> Optional[Step]:
        for step in self.steps:
            first, end = step.fixed.room
            if first <= length <= end - steps and step.key == key:
                self.steps.remove(step)
                return step
        return None

    def put_back(self, step: Step) -> None:
        step.finish()
        with self.lock:
            if step.replay is not None and step.fixed.is_kept and step.graphs is self.graphs:
                self.steps = [step, *self.steps][:MOST_STEPS]
            spare = MOST_BYTES - (self.graphs.nbytes if self.graphs else 0)
            while self.steps and sum(step.nbytes for step in self.steps) > spare:
                self.steps.pop()
            if spare < 0:
                self.graphs = None

    def note_failure(self, step: Step, reason: str) -> None:
        with self.lock:
            self.failures = [*self.failures[-2 * MOST_STEPS :], (step.key, reason)]
            self.graphs, self.steps = None, []


def _room(cache: Any, length: int, most_steps: int) -> Room:
    """A small one is rounded up far, so that other prompts fit. A large one is kept tight."""
    ahead = min(most_steps, max(AHEAD, length // 4))
    for unit in (2 * AHEAD, AHEAD // 4, 16):
        room = Room(length // unit * unit, -(-(length + ahead) // unit) * unit)
        if bytes_needed(cache, room) <= LARGEST_KEPT:
            break
    return room


def _mask_name(model: Any, inputs: Inputs) -> Optional[str]:
    """The argument that takes a mask of the cached tokens. Mamba sets it to None, for no mask."""
    name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    is_taken = name in inspect.signature(type(model).forward).parameters
    return name if is_taken and inputs.get(name, True) is not None else None


def _covers(inputs: Inputs, mask: Optional[str], length: int) -> bool:
    """Whether the mask, if there is one, has a flag for each cached token and for the new one."""
    given = inputs.get(mask or "")
    return given is None or (type(given) is Tensor and given.shape[1:] == (length + 1,))


def _others(inputs: Inputs, mask: Optional[str]) -> Inputs:
    return {name: value for name, value in inputs.items() if name not in ("cache", mask)}


def _tensors(inputs: Inputs) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def _outline(inputs: Inputs) -> tuple:
    leaves, tree = tree_flatten(inputs)
    for leaf in leaves:
        if type(leaf) is not Tensor and type(leaf) not in SCALARS:
            raise Uncapturable(f"one of its inputs is a {type(leaf).__name__}")
    return tree, [(x.shape, x.dtype, x.device) if type(x) is Tensor else x for x in leaves]
