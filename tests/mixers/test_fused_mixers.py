"""A hybrid with the decoder layer's kernel gives the stock model's results, by every route."""

import statistics
import types
from itertools import accumulate, pairwise

import peft
import pytest
import torch
from accuracy import DEVICE, HALF
from hybrids import KINDS, TOKENS, assert_same, gradients, in_pieces, mixer_of
from torch.profiler import ProfilerActivity, profile
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import LinearAttentionLayer
from transformers.models.qwen3_5 import modeling_qwen3_5

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("mixers")]

EACH_RECURRENCE = pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba"])
EACH_MIXER = pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba", "lfm2"])


def operations(action):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        action()
    return {event.name for event in profiler.events()}


def padded():
    mask = torch.ones_like(TOKENS)
    mask[0, :5] = mask[1, -3:] = 0
    return mask


def bind(mixer, name, function):
    """As the loader gives a mixer a kernel from the Hub."""
    holder = mixer._kernel_funcs[name]
    holder.forward = types.MethodType(lambda _, *args, **kwargs: function(*args, **kwargs), holder)


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_and_steps_leave_the_stock_cache(models, kind):
    kernel, stock = models(kind)
    assert_same((kernel, stock), in_pieces)
    assert "aten::conv1d" in operations(lambda: in_pieces(stock))
    assert not {"aten::conv1d", "aten::roll"} & operations(lambda: in_pieces(kernel))


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_of_a_padded_batch(models, kind):
    kernel, stock = models(kind)
    assert_same((kernel, stock), lambda model: gradients(model, attention_mask=padded()))
    assert "_ConvolutionBackward" in operations(lambda: gradients(kernel))


def test_a_layer_that_holds_its_experts_gets_their_kernels_too(models):
    kernel, _ = models("nemotron_h")
    assert {"_MixBackward", "_ConvolutionBackward"} <= operations(lambda: gradients(kernel))


@EACH_RECURRENCE
def test_a_step_leaves_no_gate_count_or_window_to_pytorch(models, kind):
    model, _ = models(kind)
    cache, x = DynamicCache(config=model.config), torch.randn(1, 1, 32, device=DEVICE)
    with torch.no_grad():
        model(TOKENS[:1], cache=cache)
        found = operations(lambda: model.model.layers[0](x, position_embeddings=None, cache=cache))
    assert not {"aten::mul", "aten::add_", "aten::cat", "aten::exp"} & found


@EACH_MIXER
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 6}]
)
def test_each_way_to_generate(models, kind, options):
    """Prompt lookup rolls the cache back, which only the stock code can."""
    prompt = TOKENS[:1, :5].repeat(1, 3)
    assert_same(models(kind), lambda model: model.generate(prompt, max_new_tokens=8, **options))


@EACH_MIXER
def test_a_static_cache_and_a_cache_with_code_of_its_own(models, kind):
    assert_same(models(kind), lambda m: in_pieces(m, cache=StaticCache(m.config, 32))[0])

    class Forgetful(LinearAttentionLayer):
        def increase_count(self, state_idx):
            self.conv_states[state_idx].mul_(0.5)

    def forgetting(model):
        cache = DynamicCache(config=model.config)
        cache.layers[0] = Forgetful()
        return in_pieces(model, cache=cache)

    assert_same(models(kind), forgetting)


@EACH_MIXER
def test_a_cache_of_another_batch_is_refused_and_not_written_past(models, kind):
    model, _ = models(kind)
    with torch.no_grad():
        cache = model(TOKENS[:1], use_cache=True).cache
        with pytest.raises(RuntimeError):
            model(TOKENS[:, :1], cache=cache)


@EACH_RECURRENCE
@pytest.mark.parametrize("child", ["norm", "out_proj", "in_proj", ""])
def test_a_hook_sees_and_changes_what_it_does_in_the_stock_model(models, kind, child):
    def hooked(model):
        mixer, seen = mixer_of(model), []
        module = next(m for name, m in mixer.named_modules() if name.startswith(child))
        module.register_forward_hook(lambda _, args, y: seen.append(y.detach().float()) or 2 * y)
        return in_pieces(model), gradients(model, attention_mask=padded()), seen

    assert_same(models(kind), hooked)


@EACH_MIXER
def test_a_kernel_that_keeps_the_window_itself_is_called(models, kind):
    def with_its_kernel(model):
        bind(mixer_of(model), "causal_conv1d_forward", lambda conv, x, *args, **kwargs: x.tanh())
        return model(TOKENS, use_cache=False).logits

    assert_same(models(kind), with_its_kernel)


@pytest.mark.parametrize("targets", ["all-linear", ["in_proj_qkv", "in_proj_a"]])
def test_a_lora_on_the_projections(models, targets):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        return in_pieces(model), gradients(model)

    assert_same(models("qwen3_5_text"), adapted)


@EACH_MIXER
def test_checkpointing_and_a_second_derivative(models, kind):
    def twice(model):
        loss = model(TOKENS, labels=TOKENS, use_cache=False).loss
        weight = next(mixer_of(model).parameters())
        (slope,) = torch.autograd.grad(loss, weight, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), weight)
        model.gradient_checkpointing_enable()
        return curvature, gradients(model)

    both = models(kind)
    for model in both:  # neither PyTorch's fused attention nor fla has a second derivative
        model.set_attn_implementation("eager")
        if kind == "qwen3_5_text":
            bind(mixer_of(model), "chunk_gated_delta_rule", _scan_in_pytorch)
    assert_same(both, twice)


@EACH_MIXER
def test_under_autocast_it_is_as_near_to_float32_as_stock(models, kind):
    """By the median of some batches. One head near zero under its norm can decide a lone one."""
    kernel, stock = models(kind)

    def results(model, tokens):
        found = [*in_pieces(model.eval(), tokens=tokens)[0], *gradients(model, tokens).values()]
        return torch.cat([*map(torch.flatten, found)])

    def error_over_stocks(tokens):
        exact = results(stock, tokens)
        with torch.autocast(DEVICE, HALF):
            ours, theirs = ((results(m, tokens) - exact).norm().item() for m in (kernel, stock))
        return ours / theirs

    batches = torch.randint(3, 64, (5, 2, 23), generator=torch.Generator().manual_seed(0))
    assert statistics.median(map(error_over_stocks, batches.to(DEVICE))) <= 2


def _scan_in_pytorch(q, k, v, *, g, beta, cu_seqlens=None, **kwargs):
    """Transformers' own, a packed sequence at a time."""
    scan = type(modeling_qwen3_5.torch_chunk_gated_delta_rule).forward.__closure__
    scan = next(
        c.cell_contents for c in scan if hasattr(c.cell_contents, "__wrapped__")
    ).__wrapped__
    ends = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    pieces = ([x[:, start:end] for x in (q, k, v, g, beta)] for start, end in pairwise(ends))
    return torch.cat([scan(*piece, use_qk_l2norm_in_kernel=True)[0] for piece in pieces], 1), None


@pytest.mark.parametrize("kind", ["qwen3_next", "lfm2"])
@pytest.mark.parametrize("with_index", [False, True])
def test_packed_sequences_give_what_they_give_alone(models, kind, with_index):
    lengths, (kernel, stock) = [5, 1, 2, 11], models(kind)
    x = torch.randn(1, sum(lengths), 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    packing = {"cu_seq_lens_q": torch.tensor([0, *accumulate(lengths)], device=DEVICE).int()}
    if with_index or kind == "lfm2":
        index = torch.arange(4).repeat_interleave(torch.tensor(lengths))
        packing["seq_idx"] = index[None].to(DEVICE).int()
    if kind != "lfm2":
        bind(mixer_of(kernel), "chunk_gated_delta_rule", _scan_in_pytorch)

    def results(model, pieces, **options):
        layer = model.model.layers[0]
        y = torch.cat([layer(piece, position_embeddings=None, **options) for piece in pieces], 1)
        return y, torch.autograd.grad(y.square().mean(), [*layer.parameters()])

    found, wanted = results(kernel, [x], **packing), results(stock, x.split(lengths, 1))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@EACH_RECURRENCE
def test_packing_that_the_scan_cannot_keep_apart_is_refused_as_in_stock(models, kind):
    for model in models(kind):
        with pytest.raises(ValueError, match="packed sequences"):
            model.cpu()(TOKENS[:1].cpu(), seq_idx=torch.arange(23)[None].int() // 9)
