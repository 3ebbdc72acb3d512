import json
import sysconfig
from importlib import metadata

import pytest
import torch
from loopback_hub import READ_ONLY_TOKEN, TOKEN, bad_gateway
from typer.testing import CliRunner

import kernelgen
from kernelgen.cli import app


def piece(name):
    return next(piece for piece in kernelgen.doctor().pieces if piece.name == name)


def test_it_reports_this_machine():
    printed = CliRunner().invoke(app, ["doctor", "--json"]).stdout
    pieces = {piece["name"]: piece for piece in json.loads(printed)["pieces"]}
    assert pieces["transformers"]["detail"] == metadata.version("transformers")
    assert pieces["gpu"]["found"] == torch.cuda.is_available()


def test_two_owners_of_triton_are_found_with_the_way_out(tmp_path, monkeypatch):
    assert piece("triton").found
    for name, version, owns in [("triton_rocm", "3.7.0", "triton"), ("torch", "2.13+rocm7.1", "")]:
        (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name.replace('_', '-')}\nVersion: {version}\n")
        (info / "top_level.txt").write_text(owns)
    monkeypatch.syspath_prepend(tmp_path)
    found = piece("triton")
    assert not found.found and "triton-rocm==3.7.0" in found.detail
    assert found.fix.endswith(
        "pip uninstall -y triton triton-rocm && pip install --no-deps triton-rocm==3.7.0 "
        "--index-url https://download.pytorch.org/whl/rocm7.1"
    )


@pytest.mark.parametrize(
    ("token", "detail"),
    [
        (TOKEN, "owner"),
        (READ_ONLY_TOKEN, "owner, with a read-only token"),
        ("hf_expired", "the Hub refuses the token"),
        ("hf_pasted\u200b", "The Hugging Face token has characters that aren't printable ASCII."),
        (None, "no token"),
    ],
)
def test_the_login(hub, token, detail):
    hub.log_in(token)
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0 and f"  {detail}\n" in result.stdout
    assert ("Needed to push" in result.stdout) == (token != TOKEN)
    assert "hf_" not in result.output


@pytest.mark.parametrize("response", [None, bad_gateway()])
def test_a_hub_out_of_reach_is_no_crash(hub, response):
    hub.intercept = lambda request, apply: response
    assert "unconfirmed" in piece("login").detail


@pytest.mark.parametrize(
    ("script", "found", "detail"),
    [
        ("echo 'Cuda tools, release 13.0, V13.0.88'", True, "13.0 at"),
        ("exit 1", False, "doesn't run"),
    ],
)
def test_nvcc(tmp_path, monkeypatch, script, found, detail):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\n{script}\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert piece("nvcc").found is found and detail in piece("nvcc").detail


def test_the_c_compiler_is_the_one_that_triton_would_take(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert (piece("cc").found, piece("cc").detail) == (False, "no gcc or clang")
    (tmp_path / "clang").touch(0o755)
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    assert not piece("cc").found and "no Python.h" in piece("cc").detail
    (tmp_path / "Python.h").touch()
    assert (piece("cc").found, piece("cc").detail) == (True, str(tmp_path / "clang"))
    monkeypatch.setenv("CC", "absent-cc")
    assert (piece("cc").found, piece("cc").detail) == (False, "no absent-cc")
