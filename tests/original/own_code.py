"""Code as people write it. Each entry is a folder of files, whose `model.py` has the `Model`."""

import textwrap

HEAD = "import math\n\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n\n"


def source(body, init="[]", inputs="[torch.randn(4, 6, 16)]"):
    example = (
        f"def get_init_inputs():\n    return {init}\n\n\ndef get_inputs():\n    return {inputs}\n"
    )
    return f"{HEAD}{textwrap.dedent(body)}\n\n{example}"


def write(folder, files):
    files = {"model.py": files} if isinstance(files, str) else files
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return f"{folder / 'model.py'}:Model"


HELPERS = """import torch

BETA = 1.702


def swish(x, beta=None):
    return x * torch.sigmoid((beta or BETA) * x)


def project(layer, x):
    return layer(x)
"""

# Huge, with a helper from a sibling, a constant, a method, a child of its own, and two results.
BLOCK = {
    "helpers.py": HELPERS,
    "model.py": source(
        """
        from helpers import project, swish

        SHIFT = 0.25


        class Scale(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.weight = nn.Parameter(torch.ones(width))

            def forward(self, x):
                return x * self.weight


        class Model(nn.Module):
            def __init__(self, width, groups):
                super().__init__()
                self.proj = nn.Linear(width, width)
                self.drop = nn.Dropout(0.5)
                self.scale = Scale(width)
                self.register_buffer("floor", torch.linspace(-1, 0, width))

            def gate(self, x, y):
                return swish(x) * y

            def forward(self, x, y, *, gain=1.0):
                h = self.drop(project(self.proj, x))
                h = self.scale(self.gate(h, y)) * gain + SHIFT
                return torch.maximum(h, self.floor), x
        """,
        init="[32768, 16]",
        inputs="[torch.rand(65536, 32768), torch.randn(65536, 32768), {'gain': 2.0}]",
    ),
}

FUNCTION = {
    "helpers.py": HELPERS,
    "model.py": source(
        """
        import helpers

        EPS = 1e-6


        def normed(x):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


        def ranked(x):
            return x.sort(-1).values + EPS


        def fused(x, w, mask, scale=EPS * 1e6):
            h = helpers.swish(ranked(helpers.project(normed, x) @ w)) * scale
            return h.masked_fill(mask, 0.0) + 1
        """,
        inputs="[torch.randn(512, 4096), torch.randn(4096, 4), torch.rand(512, 4) > 0.5]",
    ),
}

VARIED = {
    "inherited": source(
        """
        class Base(nn.Module):
            def forward(self, x):
                return self.act(x) * self.alpha + x

            def act(self, x):
                return x.relu()


        class Model(Base):
            alpha = 0.5

            def act(self, x):
                return torch.tanh(x)
        """
    ),
    "super": source(
        """
        class Norm(nn.LayerNorm):
            def forward(self, x):
                return super().forward(x) * 2


        class Middle(Norm):
            def forward(self, x):
                return F.silu(super().forward(x)) + self.__half()

            def __half(self):
                return 0.5


        class Model(Middle):
            pass
        """,
        init="[16]",
    ),
    "super with a matmul": source(
        """
        class Model(nn.Linear):
            def forward(self, x):
                return F.gelu(super().forward(x)) * 2
        """,
        init="[16, 24]",
    ),
    "a sequential child": source(
        """
        class Model(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.net = nn.Sequential(
                    nn.Linear(width, 2 * width), nn.LayerNorm(2 * width), nn.GELU(),
                    nn.Dropout(0.1), nn.Linear(2 * width, width),
                )

            def forward(self, x):
                return self.net(x)
        """,
        init="[16]",
    ),
    "a sequential": source(
        """
        class Model(nn.Sequential):
            def __init__(self, width):
                super().__init__(nn.Linear(width, width), nn.LayerNorm(width), nn.SiLU())
        """,
        init="{'width': 16}",
    ),
    "a batch norm": source(
        """
        class Model(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.norm, self.drop = nn.BatchNorm1d(width), nn.Dropout(0.5)

            def forward(self, x):
                return self.drop(self.norm(x).relu())
        """,
        init="[16]",
        inputs="[torch.rand(8, 16)]",
    ),
    "a dict of results": source(
        """
        CONFIG = {"scale": 3.0}


        class Model(nn.Module):
            def forward(self, pair, mode="tanh", bias=None):
                a, b = pair
                h = a * b * CONFIG["scale"]
                h = torch.tanh(h) if mode == "tanh" else h.relu()
                if bias is not None:
                    h = h + bias
                return {"hidden": h, "best": h.argmax(-1)}
        """,
        inputs="{'pair': (torch.randn(8, 16), torch.randn(8, 16)), 'bias': torch.randn(16)}",
    ),
    "reads a value": source(
        """
        class Model(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.rates = torch.linspace(0, 0.1, 4).tolist()
                self.weight = nn.Parameter(torch.Tensor(width, width))
                nn.init.xavier_uniform_(self.weight)

            def forward(self, x):
                top = x.detach().abs().max().item()
                return torch.sigmoid(x @ self.weight / top) * 2 + self.rates[1]
        """,
        init="[32768]",
        inputs="[torch.randn(4096, 32768, device='cuda')]",
    ),
    "heads": source(
        """
        class Model(nn.Module):
            def __init__(self, width, heads):
                super().__init__()
                self.heads, self.qkv = heads, nn.Linear(width, 3 * width)

            def forward(self, x, mask):
                b, t, c = x.shape
                q, k, v = self.qkv(x).view(b, t, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
                scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
                weights = scores.masked_fill(~mask, float("-inf")).softmax(-1)
                return (weights @ v).transpose(1, 2).reshape(b, t, c)
        """,
        init="[768, 12]",
        inputs="[torch.randn(32, 1024, 768), torch.ones(1024, 1024).tril().bool()]",
    ),
    "indices": source(
        """
        class Model(nn.Module):
            def __init__(self, vocabulary, width):
                super().__init__()
                self.embed, self.norm = nn.Embedding(vocabulary, width), nn.LayerNorm(width)

            def forward(self, ids):
                return self.norm(self.embed(ids) * 8.0)
        """,
        init="[50257, 1024]",
        inputs="[torch.randint(50257, (64, 2048))]",
    ),
    "in place": source(
        """
        class Model(nn.Module):
            def forward(self, x, y):
                y += 1
                return F.relu(x * y, inplace=True) - 1
        """,
        inputs="[torch.randn(4, 16), torch.randn(4, 16)]",
    ),
    "a tensor constant": source(
        """
        MEAN = torch.linspace(0, 1, 16)


        class Model(nn.Module):
            def forward(self, x):
                return torch.tanh(x - MEAN.to(x)) * 2 + x
        """
    ),
    "settings in objects": source(
        """
        import dataclasses
        import functools


        @dataclasses.dataclass
        class Settings:
            scale: float = 1.5
            limits: tuple = (-2.0, 2.0)


        SETTINGS, ACT, TABLE = Settings(), nn.LeakyReLU(0.3), {"shift": [0.5, 2]}
        gelu = functools.partial(F.gelu, approximate="tanh")


        def made(power):
            class Inner(nn.Module):
                def forward(self, x):
                    settings = SETTINGS
                    x = ACT(x).clamp(*SETTINGS.limits) * settings.scale + TABLE["shift"][0]
                    return gelu(x) ** power

            return Inner


        Model = made(2)
        """
    ),
    "lazy and normalised weights": source(
        """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([nn.LazyLinear(16)])
                self.layers.append(nn.utils.weight_norm(nn.Linear(16, 16)))
                self.after = nn.ModuleList([nn.LayerNorm(16), nn.GELU()])

            def forward(self, x):
                for layer in self.layers:
                    x = torch.tanh(layer(x)) + x
                for step in self.after:
                    x = step(x)
                return x
        """
    ),
    "no gradient": source(
        """
        class Model(nn.Module):
            @torch.no_grad()
            def forward(self, x):
                return torch.tanh(x) * 2
        """
    ),
    "noise": source(
        """
        class Model(nn.Module):
            def forward(self, mean, log_variance):
                deviation = torch.exp(0.5 * log_variance)
                if self.training:
                    return mean + deviation * torch.randn_like(mean)
                return mean * torch.sigmoid(deviation)
        """,
        inputs="[torch.randn(4, 16), torch.randn(4, 16)]",
    ),
    "a logarithm": source(
        """
        def Model(p, q):
            return (p * (p.log() - q.log())).sum(-1)
        """,
        inputs="[torch.rand(4096, 4096).softmax(-1), torch.rand(4096, 4096).softmax(-1)]",
    ),
    "probabilities": source(
        """
        def Model(p, labels):
            return torch.exp(-F.binary_cross_entropy(p, labels, reduction="none")) * 2
        """,
        inputs="[torch.rand(8, 16), torch.randint(2, (8, 16)).float()]",
    ),
    "a function in bfloat16": source(
        """
        from torch.nn.functional import silu


        def Model(x: torch.Tensor, limit: float = 7.0) -> torch.Tensor:
            gate, up = x.chunk(2, dim=-1)
            return silu(gate.clamp(max=limit)) * up
        """,
        inputs="torch.randn(8, 2048, 8192, dtype=torch.bfloat16)",
    ),
    "a flattened image": source(
        """
        class Model(nn.Module):
            def __init__(self, channels, features):
                super().__init__()
                self.conv = nn.Conv2d(channels, channels, 3, padding=1)
                self.head = nn.Linear(features, 10)

            def forward(self, x):
                return self.head((F.silu(self.conv(x)) + x).flatten(1))
        """,
        init="[32, 32 * 128 * 128]",
        inputs="[torch.randn(256, 32, 128, 128)]",
    ),
}
