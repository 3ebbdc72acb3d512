"""Faults planted in generated projects as a person's edits, and the checks that must find them."""

import re
import shutil
from dataclasses import dataclass

NORM, FUSION = "rmsnorm_project", "fusion_project"
GATED, ATTENTION, EXPERTS = "gated_norm_project", "attention_project", "experts_project"
LAYER = "decoder_layer_project"
LAYERS, OP, KERNEL = "layers.py", "rms_norm/__init__.py", "rms_norm/kernel.py"
ACTIVATION, PROJECTION = "mlp/activation_kernel.py", "mlp/projection_kernel.py"
MATMUL = "mlp/matmul_kernels.py"
ONE_TOKEN = "decoder/attention_kernel.py"
NO_CLEANING = ("__init__.py", "clean_up_after_loads(layers)", "")
FORWARD = "def forward(self, hidden_states: Tensor) -> Tensor:"
NORM_CALL = "return rms_norm(hidden_states, self.scale, …"
SAME_FORWARD = "forward = CustomRMSNorm.forward…"


@dataclass(frozen=True)
class Fault:
    name: str
    check: str
    says: str  # a regex that the failure must match
    edits: tuple
    project: str = NORM
    where: str | None = None  # "gpu" or "cpu", if only that finds it


def edited(project, folder, edits):
    """A copy of `project` with each (file, anchor, new text) edit made at the first match.

    An anchor ignores spaces and line breaks, and its "…" is the rest of the line. "@" in the new
    text is what the anchor matched.
    """
    root = shutil.copytree(project, folder / project.name, ignore=shutil.ignore_patterns("build"))
    (sources,) = (path.parent for path in root.glob("torch-ext/*/layers.py"))
    for file, anchor, new in edits:
        path = (sources if file.endswith(".py") else root) / file
        text = path.read_text()
        pattern = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", anchor))).replace(r"\s*…", ".*")
        found = re.search(pattern, text)
        assert found, f"{file} no longer holds {anchor!r}"
        path.write_text(text[: found.start()] + new.replace("@", found[0]) + text[found.end() :])
    return root


def fault(name, check, says, *edits, **more):
    return Fault(name, check, says, edits, **more)


def at_top(line):
    return LAYERS, "from torch import Tensor, nn", f"@\nimport torch\n{line}"


def in_forward(*lines):
    return LAYERS, FORWARD, "\n        ".join(["@", *lines])


def norm_body(*lines):
    return LAYERS, NORM_CALL, "\n        ".join(lines)


FAULTS = [
    # The package.
    fault("no-licence", "metadata", "no licence", ("build.toml", "license = …", 'license = ""')),
    fault("absolute-import", "imports", "layers.py:\\d+ imports its own package",
          (LAYERS, "from .rms_norm import", "from rmsnorm.rms_norm import")),
    fault("undeclared-library", "imports", "imports numpy", at_top("import numpy")),
    fault("union-annotation", "python39", "rms_norm/__init__.py:\\d+",
          (OP, "weight: Optional[Tensor]", "weight: Tensor | None")),
    fault("match-statement", "python39", "match",
          in_forward("match hidden_states.ndim:", "    case 0:", "        return hidden_states")),
    fault("fixed-op-namespace", "namespace", "'my_ops'",
          ("_support/runtime.py", "custom_op(name,", 'custom_op(f"my_ops::{function.__name__}",')),
    fault("unguarded-import", "standalone", "layers.py:\\d+",
          at_top("from transformers import Concatenate")),
    fault("layers-not-exported", "rules", "no `layers`",
          ("__init__.py", "from . import layers", "layers_ = None"),
          ("__init__.py", "__all__ = …", ""), NO_CLEANING),
    fault("constant-on-the-layer", "rules", "member BLOCK",
          (LAYERS, "has_backward = True", "@\n    BLOCK = 1024")),
    fault("layout-without-forward", "rules", "returns None", (LAYERS, SAME_FORWARD, "")),
    fault("misnamed-layout", "rules", "exactly RMSNormMLPLayout",
          (LAYERS, "class RMSNormMLPLayout", "class RMSNormMlpLayout"), project=FUSION),
    fault("card-names-an-old-class", "card", "doesn't define",
          ("CARD.md", ':CustomRMSNorm"', ':FastRMSNorm"')),
    fault("card-without-trust", "card", "trust_remote_code",
          ("CARD.md", ', "trust_remote_code": True', "")),
    # The mapping.
    fault("short-paths", "mapping", "paths are written in full",
          ("CARD.md", "model.layers.*.post_", "*.post_"),
          ("CARD.md", "model.layers.*.mlp", "*.mlp"), project=FUSION),
    fault("siblings-but-no-chain", "mapping", "isn't the output of",
          ("CARD.md", '*.post_attention_layernorm")', '*.input_layernorm")'), project=FUSION),
    fault("rule-misses-the-head-norms", "weights", "k_norm.scale and \\d+ more got no value",
          (LAYERS, '"norm.weight", "norm.scale"', '"layernorm.weight", "layernorm.scale"')),
    fault("buffer-set-in-init", "weights", "holds no value",
          (LAYERS, "super().__init__()",
           '@\n        self.register_buffer("gain", torch.ones(()), persistent=False)'),
          in_forward("hidden_states = hidden_states * self.gain")),
    fault("gate-and-up-swapped", "forward", "1x1 tokens(.|\n)*gate_proj and up_proj look swapped",
          (LAYERS, '"mlp.gate_proj.weight", "mlp.up_proj.weight"',
           '"mlp.up_proj.weight", "mlp.gate_proj.weight"'), project=FUSION),
    fault("regex-rule", "save", "saved checkpoint lacks",
          (LAYERS, '"mlp.down_proj.weight"', '"mlp.down_?proj.weight"'), project=FUSION),
    fault("reads-the-checkpoint-itself", "sharded", "FileNotFoundError",
          (LAYERS, "super().__init__()",
           "@\n        open(f'{mlp.config.name_or_path}/model.safetensors').close()"),
          project=FUSION),
    fault("rule-matches-its-own-result", "reload", "second load", NO_CLEANING,
          (LAYERS, '"norm.scale"', '"norm.norm.weight"'),
          (LAYERS, "self.scale = …", "self.norm = nn.RMSNorm(hidden_size)"),
          *[(LAYERS, "self.scale", "self.norm.weight")] * 2),
    fault("patches-stay-registered", "caveats", "later in the same process", NO_CLEANING),
    fault("card-hides-a-limit", "caveats", "pickle", ("CARD.md", "pickle", "copie"),
          project=FUSION),
    # Falling back.
    fault("always-falls-back", "kernel-ran", "launches none of it in eval",
          (OP, "if not (use_kernel(", "if x.ndim > 2 or not (use_kernel(")),
    fault("falls-back-in-training", "kernel-ran", "launches none of it in train",
          at_top("from .rms_norm import reference"),
          (LAYERS, SAME_FORWARD, FORWARD + "\n        return reference.rms_norm("
           "hidden_states, self.scale, 1e-6, 0.0, True)")),
    fault("silent-fall-back-in-float16", "launches", "no kernel in float16",
          (OP, "if not (use_kernel(", "if x.dtype == torch.float16 or not (use_kernel(")),
    # The maths.
    fault("one-plus-weight", "forward", "scales by 1 \\+ weight",
          (LAYERS, "cast_first=True", "offset=1.0, cast_first=True")),
    fault("wrong-eps", "forward", "looks like 1e-05",
          norm_body("return rms_norm(hidden_states, self.scale, 1e-5, cast_first=True)")),
    fault("mean-over-the-block", "forward", "width 48(.|\n)*1.155 times",
          (KERNEL, "(x * x, axis=1, keep_dims=True) / WIDTH",
           "(x * x, axis=1, keep_dims=True) / x.shape[1]")),
    fault("wrong-activation", "logits", "output is off by",
          (ACTIVATION, "= logistic(x)", "= logistic(1.702 * x)"), project=FUSION),
    fault("one-token-path-skips-the-scale", "decode", "step 2",
          (MATMUL, "x *= OFFSET + …", "pass"), project=FUSION),
    fault("cache-is-written-one-place-early", "generate", "Call 1(.|\n)*output of step 2",
          ("attention/kernel.py", "tl.load(newest_ptr)", "@ - 1"), project=LAYER),
    fault("layer-counts-its-calls", "generate", "ran eagerly(.|\n)*from step to step",
          (LAYERS, "residual = hidden_states", '@; self.calls = vars(self).get("calls", 0) + 1'),
          project=LAYER),
    fault("kernelize-lacks-a-layer", "kernelize", "nothing that these kernels replace",
          ("__init__.py", "KERNELS = {", "KERNELS = {} and {"), project=LAYER),
    fault("dot-in-tf32", "forward", "2x3 tokens(.|\n)*ieee",
          (PROJECTION, "rows and x.element_size() == 2", "rows"), project=FUSION),
    fault("large-batch-path", "float16", "20x31 tokens",
          (MATMUL, "tl.cdiv(rows, BLOCK)", "rows // BLOCK"),
          project=FUSION),
    fault("tiled-matmul-of-a-whole-layer", "coverage", "8x78 tokens.*project_many",
          (PROJECTION, "project_many, N=n, K=k, ACTIVATION=activation",
           "project_many, N=n, K=k, ACTIVATION='relu'"), project=LAYER),
    fault("result-left-in-float32", "float16", "output is float32",
          norm_body("return rms_norm(hidden_states.float(), self.scale, 1e-6)")),
    fault("squares-in-16-bits", "values", "float16.*values near",
          (KERNEL, "tl.sum(x * x,", "tl.sum((x * x).to(DTYPE).to(tl.float32),"),
          (KERNEL, "eps: float, WIDTH: tl.constexpr", "@, DTYPE: tl.constexpr = tl.float32"),
          (KERNEL, "normalize(x.to(tl.float32), eps, WIDTH", "@, x.dtype")),
    # Masks and strides.
    fault("store-without-a-mask", "forward", "tl.store reaches(.|\n)*norm/kernel.py:\\d+",
          (KERNEL, "col, y, mask=mask)", "col, y, mask=col < WIDTH)"), where="cpu"),
    fault("grid-rounds-down", "forward", "1x1 tokens(.|\n)*NaN",
          ("_support/launch.py", "-(-a // b)", "a // b")),
    fault("block-too-narrow", "widths", "width 4097",
          ("rms_norm/tuning.py", "cols = triton.next_power_of_2(width)",
           "cols = min(4096, triton.next_power_of_2(width))")),
    fault("whole-layer-assumes-a-round-width", "widths", "MLP width 37",
          (ACTIVATION, "def forward(…", "@\n    x = x + x.shape[-1] // (1 + gated) % 2"),
          project=LAYER),
    fault("no-empty-batch", "widths", "1x0 tokens",
          in_forward("hidden_states = hidden_states.reshape(*hidden_states.shape[:-1], -1)")),
    fault("input-assumed-contiguous", "strides", "input as", (OP, "x = x.contiguous()", "pass")),
    fault("gradient-assumed-contiguous", "strides", "gradient as", (OP, "dy.contiguous()", "dy")),
    # Right at the twin's sizes, and wrong at the model's.
    fault("two-input-norm-reads-64-columns", "forward", "width 128",
          ("gated/kernel.py", "hidden_states * hidden_states", "tl.where(col < 64, @, 0.0)"),
          project=GATED),
    fault("block-smaller-than-a-head", "sizes", "true head size|all sizes true",
          ("attention/kernel.py", "tl.arange(0, triton.next_power_of_2(SIZE))", "tl.arange(0, 64)"),
          project=ATTENTION),
    fault("cached-keys-read-64-columns", "sizes", "cached tokens",
          (ONE_TOKEN, "tl.dot(q, k.T,", "tl.dot(tl.where(col < 64, q, 0.0), k.T,"), project=LAYER),
    fault("one-span-of-a-long-cache", "sizes", "after 1100 cached tokens",
          (ONE_TOKEN, "mask=part < spans, other=-3e38", "mask=part < 1, other=-3e38"),
          project=LAYER),
    fault("at-most-64-experts", "sizes", "true experts|all sizes true",
          (LAYERS, "stock_result =",
           "top_k_weights = top_k_weights * (top_k_index < 64)\n        @"),
          project=EXPERTS),
    fault("mlp-at-most-2048-wide", "forward", "true MLP width|width 1024,",
          (PROJECTION, "_launch(kernel, N=n,", "_launch(kernel, N=min(n, 2048),"),
          project=FUSION),
    # Backward.
    fault("no-autograd-rule", "backward", "has no gradient",
          (OP, "run = _RMSNorm.apply if …", "run = _rms_norm_forward")),
    fault("weight-gets-no-gradient", "train", "gradient of .*scale",
          (OP, "return grads[0], dweight,", "return grads[0], None,")),
    fault("backward-drops-a-term", "backward", "gradient of the input",
          (KERNEL, "dx = dy - unit * …", "dx = dy")),
    fault("fast-path-under-frozen-weights", "backward", "weights frozen",
          ("mlp/__init__.py", "needs_grad(x, weight,", "needs_grad(weight,"),
          project=FUSION),
    fault("training-forward-differs", "train", "model's output",
          (LAYERS, SAME_FORWARD,
           FORWARD + "\n        return rms_norm(hidden_states, None, 1e-6)")),
    # State.
    fault("backward-in-place", "inputs", "incoming gradient was overwritten",
          (KERNEL, "dx = torch.empty_like(x)", "dx = dy")),
    fault("forward-in-place", "inputs", "input was overwritten",
          (KERNEL, "y = torch.empty_like(x, …", "y = x")),
    fault("output-buffer-kept", "repeat", "later call overwrote",
          (KERNEL, "y = torch.empty_like(x, …",
           "y = vars(forward).setdefault(f'{x.shape}{x.dtype}', torch.empty_like(x))")),
    fault("weight-cached", "repeat", "kept from an earlier call",
          norm_body("scale = vars(self).setdefault('kept', self.scale.clone())",
                    "return rms_norm(hidden_states, scale, 1e-6, cast_first=True)")),
    fault("weight-read-directly", "wrapped", "projections wrapped",
          (LAYERS, "project(hidden, self.down_proj)",
           "nn.functional.linear(hidden, self.down_proj.weight)"), project=FUSION),
    fault("adapter-left-out", "lora", "child.weight",
          (LAYERS, "project(hidden, self.down_proj)",
           "nn.functional.linear(hidden, self.down_proj.weight)"), project=FUSION),
    # Compiling.
    fault("graph-break", "compile", "Data.dependent",
          in_forward("if hidden_states.isnan().any():", "    raise ValueError('NaN')")),
    fault("python-in-a-kernel", "gpu-targets", "norm_forward.*sm_80",
          (KERNEL, "if CAST_FIRST:", "if sum([CAST_FIRST for _ in 'x']):"), where="cpu"),
    fault("tile-too-large-for-one-gpu", "gpu-targets", "attend_span for gfx942(.|\n)*has 65,536",
          ("decoder/tuning.py", '"BLOCK_KEYS": keys',
           '"BLOCK_KEYS": 256 if __import__("torch").version.hip else keys'), project=LAYER),
    fault("hoppers-tiles-for-later-gpus", "gpu-targets", "for sm_120(.|\n)*has 101,376",
          ("_support/launch.py", "[0] == 9", "[0] >= 9"), project=LAYER),
    # Only a GPU shows these.
    fault("offsets-in-32-bits", "large", "8,388,624 rows",
          (KERNEL, "tl.program_id(0).to(tl.int64)", "tl.program_id(0)"), where="gpu"),
    fault("default-stream", "streams", "side stream",
          ("_support/launch.py", "1, 1, stream,", "1, 1, 0,"), where="gpu"),
    fault("waits-for-the-gpu", "cuda-graph", "synchroniz",
          in_forward("if not torch.compiler.is_compiling():",
                     "    assert hidden_states.isfinite().all()"), where="gpu"),
    fault("alignment-assumed", "strides", "16-byte",
          ("_support/launch.py", "pointer % 16 == 0", "True"), where="gpu"),
    fault("bfloat16-taken-for-float16", "bfloat16", "output is float16",
          (KERNEL, "dtype=result_dtype(x, weight, cast_first)",
           "dtype=torch.float16 if x.element_size() == 2 else x.dtype"), where="gpu"),
]  # fmt: skip

# Edits that are right, which no check may fail.
REWRITES = {
    "plain-pytorch": (
        norm_body(
            "x = hidden_states.float()",
            "x = x / (x.square().sum(-1, keepdim=True) / x.shape[-1] + 1e-6).sqrt()",
            "return (x * self.scale.float()).to(hidden_states.dtype)",
        ),
    ),
    "another-summation-order": (
        (
            KERNEL,
            "tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / WIDTH + eps)",
            "1 / tl.sqrt(tl.max(tl.cumsum(x * x / WIDTH, axis=1), axis=1, keep_dims=True) + eps)",
        ),
    ),
}
