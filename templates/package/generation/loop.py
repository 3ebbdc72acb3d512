"""One call of `generate`: the function that its loop calls for each token after the first.

With a compiled step, that loop reads its stop flag one step late, so that the host stays ahead of
the device. It then drops the extra token. We see to it that such a step leaves no other trace.
"""

import sys
from types import FrameType
from typing import Any, Optional

import torch
from transformers import GenerationMixin
from transformers.generation import utils as generation
from transformers.modeling_outputs import CausalLMOutput

from .._support.runtime import fall_back
from .cache import require_plain, stop_recording
from .graph import Graphs, Uncapturable
from .sampling import Drawn, with_fused_sampling
from .step import Inputs, Step
from .watch import Watch

_MOST_SURPRISES = 2  # changes to the model, the cache or the inputs that are worth a new step
# What we rely on in Transformers' private code.
_LOOP_NAMES = {"is_compiled", "stop_check", "logits_processor", "stopping_criteria", "streamer"}
_LOOP_NAMES |= {"synced_gpus", "model_kwargs", "generation_config", "softmax", "multinomial"}
_CHECK_NAMES = {"slots", "rotate", "cache"}


class Loop:
    """Only the loop's frame holds this, so it is finalised as the call ends, in any way."""

    step: Optional[Step] = None
    skipped: Optional[tuple[list, list]] = None  # the processors and criteria, in an extra step

    def __init__(self, model: Any, status: Any, caller: FrameType) -> None:
        """Raises `Uncapturable` if the call can't use a graph."""
        _require_the_stock_loop(caller)
        local = caller.f_locals
        config, streamer = local["generation_config"], local["streamer"]
        Graphs.current_stream(model.device)
        self.processors, self.criteria = local["logits_processor"], local["stopping_criteria"]
        callbacks = [*self.processors, *self.criteria, *filter(None, [streamer])]
        if config.do_sample:
            self.processors[:] = with_fused_sampling(self.processors, config.output_scores)
        if config.output_hidden_states or config.output_attentions:
            raise Uncapturable("it returns hidden states or attentions")
        if config.is_assistant or local["synced_gpus"] or not config.use_cache:
            raise Uncapturable("it is an assistant's, is synced across GPUs or has no cache")
        require_plain(local["model_kwargs"].get("cache"))

        self.model, self.status, self.shelf = model, status, status.shelf
        self.watch: Any = None
        self.outputs: Any = None  # the same object for every token of one step
        self.is_eager = False  # for the rest of the call
        self.may_change = not all(map(_is_stock, callbacks))
        self.samples, self.surprises = config.do_sample, 0
        self.steps_left = (self.criteria.max_length or sys.maxsize) - local["input_ids"].shape[1]
        self.stop_check: Any = None

    def __call__(self, **inputs: Any) -> Any:
        if self.stop_check is None:
            self._take_over_the_undoing(sys._getframe(1).f_locals["stop_check"])
        self.steps_left -= 1
        is_loaded = self._load(inputs)
        step = self.step
        if is_loaded and step is not None and step.replay is not None and not step.draws:
            step.replay()  # first, so that the device is busy while we wait for the flag
            return self._skip() if self._has_stopped() else self._outputs(step, replayed=True)
        if self._has_stopped():
            return self._skip()
        try:
            step = self._ready_step(inputs)
        except (Uncapturable, torch.OutOfMemoryError) as obstacle:
            self._leave()
            self.is_eager, self.status.reason, step = True, str(obstacle), None
        if step is None:
            return self.model(**inputs)
        if step.replay is None:
            self._warm_up(step)
        else:
            step.replay()
        return self._outputs(step, replayed=step.replay is not None)

    def __del__(self) -> None:
        if self.skipped is not None:
            self.processors[:], self.criteria[:] = self.skipped
        self._leave()

    def _load(self, inputs: Inputs) -> bool:
        """Whether the present step can go on, with these inputs. If not, it is given up."""
        step = self.step
        if step is None:
            return False
        is_unsure = self.may_change or step.replay is None
        if not (step.load(inputs) and (not is_unsure or self.watch.holds())):
            self.surprises += 1
        elif step.fixed.length < step.fixed.room.end:
            return True
        self._leave()
        return False

    def _ready_step(self, inputs: Inputs) -> Optional[Step]:
        """The step for these inputs, captured if it has run once."""
        if self.is_eager or inputs.get("cache") is None:  # Phi-3 starts again at a certain length
            return None
        if self.surprises > _MOST_SURPRISES:
            raise Uncapturable("the model, its cache or its inputs change from step to step")
        if self.step is None:
            if self.watch is None or not self.watch.holds():
                self.watch = Watch(self.model)
            self.step = self.shelf.take(self.model, self.watch.settings, inputs, self.steps_left)
        elif self.step.replay is None:
            self._capture(self.step)
        return self.step

    def _warm_up(self, step: Step) -> None:
        """Kernels compile and libraries tune themselves in a first run, which a capture can't."""
        before = _random_state(self.model.device)
        step.run(self.model)
        step.draws = self.watch.trains and not _random_state(self.model.device).equal(before)

    def _capture(self, step: Any) -> None:
        try:
            step.replay = step.graphs.capture(lambda: step.run(self.model), draws=step.draws)
        except Exception as error:  # a step that waits for the host can raise anything
            cause = str(error).strip().partition("\n")[0]
            reason = f"its step can't be captured ({cause})"
            self.shelf.note_failure(step, reason)
            fall_back(f"generate is eager, since {reason}")
            raise Uncapturable(reason) from None

    def _outputs(self, step: Step, *, replayed: bool) -> Any:
        step.fixed.length += 1
        self.status.replays += replayed
        if self.outputs is None:
            self.outputs = step.output_class(logits=step.logits, cache=step.cache)
        return self.outputs

    def _leave(self) -> None:
        step, self.step, self.outputs = self.step, None, None
        if step is not None:
            self.shelf.put_back(step)

    def _take_over_the_undoing(self, stop_check: Any) -> None:
        """It would crop an extra token from the cache, but we never put one there."""
        self.stop_check = stop_check
        if getattr(stop_check, "cache", None) is not None:
            stop_recording(stop_check.cache)
            stop_check.cache = None

    def _has_stopped(self) -> bool:
        """Whether every sequence had ended before this step, which the loop doesn't know yet."""
        if not hasattr(self.stop_check, "slots"):
            return False
        should_stop, _, copied = self.stop_check.slots[1]
        copied.synchronize()
        return bool(should_stop)

    def _skip(self) -> Any:
        """Outputs for the extra step. No processor or criterion sees it, and nothing is drawn."""
        tokens = torch.zeros_like(self.stop_check.slots[1][1], device=self.model.device)[:, None]
        self.skipped = [*self.processors], [*self.criteria]
        self.processors[:], self.criteria[:] = [_NoDraw(tokens)] * bool(self.samples), []
        return CausalLMOutput(logits=tokens[:, None])


class _NoDraw:
    def __init__(self, tokens: torch.Tensor) -> None:
        self.drawn = Drawn(tokens)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Drawn:
        return self.drawn


def _require_the_stock_loop(caller: FrameType) -> None:
    """Chunked prefill and assisted decoding ask for the compiled step too, with other shapes."""
    code = caller.f_code
    if code is not GenerationMixin._sample.__code__:
        raise Uncapturable("it doesn't decode one token at a time, greedily or by sampling")
    check = getattr(generation, "DeferredStopCheck", None)
    in_check = {*check.__call__.__code__.co_names} if check else set()
    if not ({*code.co_varnames, *code.co_names} >= _LOOP_NAMES and in_check >= _CHECK_NAMES):
        raise Uncapturable("this version of Transformers has another loop")


def _is_stock(callback: Any) -> bool:
    """Whether a processor, a criterion or a streamer runs only the libraries' code."""
    is_stock = type(callback).__module__.startswith("transformers.")
    return is_stock and not hasattr(callback, "_prefix_allowed_tokens_fn")


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
