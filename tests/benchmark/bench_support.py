"""A hand-written project, a tiny model, and a CPU in the GPU's place."""

import contextlib
import json
import time
from pathlib import Path

import torch

from kernelgen.benchmark.agenda import read_agenda
from kernelgen.benchmark.gpu import Graph
from kernelgen.benchmark.run import run
from kernelgen.core.card import Use, write_snippet
from kernelgen.core.project import open_project
from kernelgen.loading.package import open_package
from kernelgen.model import project_model

CONFIG = {
    "model_type": "qwen3",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 300,
    "tie_word_embeddings": True,
}
FUSED = (("RMSNorm", "model.layers.*.post_attention_layernorm"), ("MLP", "model.layers.*.mlp"))
KERNELS = {
    "norm-mlp": Use(FUSED, "Fusion"),
    "rope": Use("rotary_pos_emb", "Rope"),
    "rmsnorm": Use("RMSNorm", "Norm"),
}


class Cpu:
    """Does what `Gpu` does with the host's clock. A replay writes the first outputs again."""

    device = torch.device("cpu")
    name = "Test CPU"
    cache_bytes = 1
    timing = staticmethod(contextlib.nullcontext)
    mark = staticmethod(time.perf_counter)

    def wait(self):
        pass

    release = wait

    def between(self, start, end):
        return end - start

    def capture(self, calls, count):
        outputs = [call() for call in calls]

        def replay():
            for index in range(count):
                outputs[index % len(calls)] = calls[index % len(calls)]()

        return Graph(replay, outputs)

    def device_time(self, graph, replays):
        return self.wall_time([graph.replay] * replays)

    def wall_time(self, calls):
        start = self.mark()
        for call in calls:
            call()
        return self.mark() - start

    def peak_bytes(self, call):
        call()
        return 0


def write_project(root, recipes=tuple(KERNELS), edit=("", ""), **config):
    uses = tuple(KERNELS[recipe] for recipe in recipes)
    snippet = write_snippet(uses, repo_id="a/by-hand", version=1, model="tiny", auto_class="Auto")
    entries = [f'[[kernel]]\nlayer = "{KERNELS[r].layer}"\nrecipe = "{r}"\n' for r in recipes]
    layers = Path(__file__).with_name("bench_layers.py").read_text()
    assert edit[0] in layers
    files = {
        "kernelgen.toml": 'format = 1\nmodel = "tiny"\nbackend = "triton"\n' + "".join(entries),
        "build.toml": '[general]\nname = "by-hand"\nversion = 1\nlicense = "MIT"\n'
        'backends = ["cpu", "cuda"]\n',
        "model-config.json": json.dumps(CONFIG | config),
        "CARD.md": f"```python\n{snippet}```\n",
        "torch-ext/by_hand/__init__.py": "from . import layers\n",
        "torch-ext/by_hand/layers.py": layers.replace(*edit),
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return open_project(root)


def bench_on_cpu(project, gpu=None, **asked):
    agenda = read_agenda(project, **{"peers": ["torch"], **asked})
    return run(project, open_package(project.root), project_model(project), agenda, gpu or Cpu())


def failures(results):
    return {
        (case.title, part.name if part is not case else ""): part.failure
        for case in results.cases
        for part in (case, *case.figures)
        if part.failure
    }
