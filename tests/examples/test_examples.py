import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelgen.core.files import read_tree

EXAMPLES = Path(__file__).parents[2] / "examples"


def sources(project):
    made = ("build/", ".ruff_cache/", ".pytest_cache/")
    return {name: data for name, data in read_tree(project).items() if not name.startswith(made)}


@pytest.mark.parametrize("fixture", ["rmsnorm_project", "fusion_project"])
def test_the_examples_are_what_the_commands_write(fixture, request):
    project = request.getfixturevalue(fixture)
    fresh, kept = sources(project), sources(EXAMPLES / project.name)
    # A later Transformers may add fields to a config.
    configs = [json.loads(files.pop("model-config.json")) for files in (kept, fresh)]
    assert configs[0].items() <= configs[1].items()
    stale = [name for name in fresh.keys() | kept.keys() if fresh.get(name) != kept.get(name)]
    assert not stale, "run scripts/refresh_examples.sh"


@pytest.mark.thorough
def test_the_script_answers_with_real_weights(tmp_path):
    kernel = shutil.copytree(EXAMPLES / "rmsnorm-mlp", tmp_path / "kernel")
    result = subprocess.run(
        [sys.executable, EXAMPLES / "generate.py", "--kernel", kernel, "--tokens", "10"],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert "Paris" in result.stdout, result.stderr
