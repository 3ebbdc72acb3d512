"""A project that builds and loads in milliseconds, and the steps of a push without its check."""

import json
from dataclasses import replace

from kernels import get_kernel

from kernelgen.checks.report import CheckResult, Report
from kernelgen.core.card import Use, write_snippet
from kernelgen.core.project import open_project
from kernelgen.hub.remote import Remote
from kernelgen.publishing.preflight import PushOptions, preflight
from kernelgen.publishing.publish import publish
from kernelgen.publishing.release import build_release

REPO = "owner/tiny"
REPORT = Report(
    checks=(CheckResult("logits", "passed", ""), CheckResult("cuda-graph", "skipped", "no GPU")),
    model="qwen3",
    hardware="a CPU",
    versions={"transformers": "5.27.1", "torch": "2.13.0"},
)
LAYERS = """
class Norm:
    def forward(self, hidden_states):
        return {answer!r}
"""
BUILD_TOML = """\
# Read by kernel-builder too.
[general]
name = "tiny"
version = {version}
license = "MIT"
backends = ["cpu", "cuda", "rocm", "metal"]

[torch-noarch]
"""


def write_project(root, answer="old", *, version=1, files=()):
    """A project whose layer returns `answer`."""
    snippet = write_snippet(
        (Use("RMSNorm", "Norm"),),
        repo_id="your-name/tiny",
        version=1,
        model="qwen3",
        auto_class="AutoModel",
    )
    contents = {
        "kernelgen.toml": 'format = 1\nmodel = "qwen3"\nbackend = "triton"\nkernel = []\n',
        "build.toml": BUILD_TOML.format(version=version),
        "CARD.md": f"---\nlicense: mit\n---\n\n## Use\n\n```python\n{snippet}```\n",
        "benchmarks/benchmark.py": "SHAPES = []\n",
        "torch-ext/tiny/__init__.py": 'from . import layers\n\n__all__ = ["layers"]\n',
        "torch-ext/tiny/layers.py": LAYERS.format(answer=answer),
        **dict(files),
    }
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    return root


def release_of(root, answer="old", **options):
    return build_release(open_project(write_project(root, answer, **options)))


def variant_like(release, name):
    """The files of a compiled variant that was built elsewhere from the sources of `release`."""
    files = {
        path.replace("torch-cpu", name): content
        for path, content in release.files.items()
        if path.startswith("build/torch-cpu/")
    }
    metadata = json.loads(files[f"build/{name}/metadata.json"])
    metadata["id"] = f"_tiny_elsewhere_{release.sources}"
    del metadata["digest"]
    return files | {
        f"build/{name}/metadata.json": json.dumps(metadata).encode(),
        f"build/{name}/_tiny.so": b"\x7fELF" + release.sources.encode(),
    }


def with_files(release, files):
    return replace(release, files={**release.files, **files})


def look(release, repo=REPO, **options):
    return preflight(Remote(repo), release, PushOptions(**options))


def send(release, repo=REPO, report=REPORT, **options):
    return publish(look(release, repo, **options), report)


def answer_of(version=1, repo=REPO):
    """What the layer returns, as the real loader finds it."""
    return get_kernel(repo, version=version, trust_remote_code=True).layers.Norm().forward(None)


def build_files(files):
    return {
        path: data for path, data in files.items() if path.startswith(("build/", "benchmarks/"))
    }
