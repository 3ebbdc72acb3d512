import json
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import transformers
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st
from transformers import dynamic_module_utils

from kernelgen.core.errors import Refused, UsageError
from kernelgen.model import (
    build_skeleton,
    build_twin,
    config_limits,
    dump_config,
    project_model,
    resolve_model,
)

LLAMA = {"model_type": "llama", "hidden_size": 576, "num_attention_heads": 9}
CUSTOM = {
    "model_type": "homemade",
    "auto_map": {"AutoConfig": "code.HomeConfig", "AutoModelForCausalLM": "code.HomeModel"},
}
CUSTOM_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class HomeConfig(LlamaConfig):
    model_type = "homemade"

class HomeModel(LlamaForCausalLM):
    config_class = HomeConfig
"""


class ConfigServer(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repo = self.path.strip("/").removesuffix("/resolve/main/config.json")
        self.server.asked.append(self.path)
        status, code = {
            "org/gated": (401, "GatedRepo"),
            "org/adapter": (404, "EntryNotFound"),
            "org/down": (503, ""),
        }.get(repo, (404, "RepoNotFound"))
        config = {"org/model": LLAMA, "ownerless": LLAMA, "org/custom": CUSTOM}.get(repo)
        if self.server.refusal:
            config, (status, code) = None, self.server.refusal
        self.body = json.dumps(config).encode()
        self.send_response(200 if config else status)
        self.send_header("X-Error-Code", "" if config else code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"etag"')
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *args):
        pass


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)


def cut_network(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        point_at(monkeypatch, unused.getsockname()[1])


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), ConfigServer)
    server.asked, server.refusal = [], None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    point_at(monkeypatch, server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def save(folder, config, name="config.json"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(config))
    return folder


def test_the_default_is_qwen3_at_its_smallest_size_and_needs_no_network(hub):
    source = resolve_model(None)
    assert (source.name, source.checkpoint) == ("Qwen/Qwen3-0.6B", None)
    assert build_skeleton(source).model.num_parameters() == 596_049_920
    assert hub.asked == []


@given(st.data(), st.sampled_from(["llama", "gpt_neox", "xlm-roberta", "qwen3_moe"]))
def test_a_type_in_any_spelling(data, model_type):
    spellings = ["-_" if c in "-_" else c + c.upper() for c in model_type]
    typed = "".join(data.draw(st.sampled_from(options)) for options in spellings)
    source = resolve_model(f" {typed}\t")
    assert (source.name, source.config.model_type) == (model_type, model_type)


@pytest.mark.parametrize(
    "typed",
    [
        " org/model ",
        "org/model/",
        "https://huggingface.co/org/model",
        "huggingface.co/org/model/tree/main",
        "https://hf.co/org/model/blob/main/config.json",
        "HTTPS://HuggingFace.co/org/model?library=transformers#usage",
    ],
)
def test_a_hub_model_by_id_or_address(typed, hub):
    source = resolve_model(typed)
    assert (source.name, source.checkpoint) == ("org/model", "org/model")
    assert source.config.hidden_size == 576
    files = {path for path in hub.asked if "/resolve/" in path}
    assert files == {"/org/model/resolve/main/config.json"}


def test_a_hub_model_with_no_owner():
    for typed in ("ownerless", "https://huggingface.co/ownerless/tree/main"):
        assert resolve_model(typed).checkpoint == "ownerless"


def test_a_folder_and_its_config_are_one_model(tmp_path):
    folder = save(tmp_path / "my model", LLAMA)
    assert resolve_model(folder).checkpoint is None
    (folder / "model.safetensors").touch()
    for typed in (folder, "my model/", " ./my model/config.json"):
        source = resolve_model(typed)
        assert (source.name, source.checkpoint) == ("my model", str(folder))
        assert str(tmp_path) not in dump_config(source)


def test_a_folder_hides_a_type_only_if_it_holds_a_model(tmp_path):
    (tmp_path / "gpt2").mkdir()
    assert resolve_model("gpt2").config.model_type == "gpt2"
    save(tmp_path / "gpt2", LLAMA)
    assert resolve_model("gpt2").config.model_type == "llama"


def test_a_config_saved_on_windows(tmp_path):
    text = json.dumps(LLAMA, indent=2).replace("\n", "\r\n")
    (tmp_path / "small.json").write_bytes(text.encode("utf-8-sig"))
    source = resolve_model("small.json")
    assert (source.name, source.checkpoint) == ("small", None)
    assert dump_config(source) == dump_config(resolve_model("org/model"))


@pytest.mark.parametrize(
    ("model_type", "architectures", "model_class", "auto_class"),
    [
        ("llama", None, "LlamaForCausalLM", "AutoModelForCausalLM"),
        ("llama", ["LLaMAForCausalLM"], "LlamaForCausalLM", "AutoModelForCausalLM"),
        ("llama", ["LlamaModel"], "LlamaModel", "AutoModel"),
        ("bert", ["BertForMaskedLM"], "BertForMaskedLM", "AutoModelForMaskedLM"),
        ("vit", None, "ViTModel", "AutoModel"),
        ("llava", None, "LlavaForConditionalGeneration", "AutoModelForImageTextToText"),
        ("mllama", None, "MllamaForConditionalGeneration", "AutoModelForImageTextToText"),
    ],
)
def test_the_class_and_what_loads_it(
    model_from, model_type, architectures, model_class, auto_class
):
    source = model_from(model_type, architectures=architectures)
    assert source.model_class is getattr(transformers, model_class)
    assert source.auto_class == auto_class


@pytest.mark.parametrize("typed", [None, "gpt2", "bamba", "llava", "org/model"])
def test_a_dumped_config_reads_back_without_the_network(typed, tmp_path, hub):
    source = resolve_model(typed)
    stored = tmp_path / "model-config.json"
    stored.write_text(dump_config(source))
    assert "transformers_version" not in stored.read_text()
    hub.asked.clear()
    again = project_model(
        SimpleNamespace(generated=True, has_own_code=False, model="a/b", model_config=stored)
    )
    assert (again.name, again.checkpoint, hub.asked) == ("a/b", None, [])
    assert (again.config, again.model_class) == (source.config, source.model_class)
    assert dump_config(again) == dump_config(resolve_model(stored)) == stored.read_text()


def test_an_override_comes_before_the_project_and_the_default_after(tmp_path):
    project = SimpleNamespace(
        generated=True, has_own_code=False, model="a/b", model_config=tmp_path / "model-config.json"
    )
    assert project_model(project, "gpt2").name == "gpt2"
    assert project_model(None).name == "Qwen/Qwen3-0.6B"
    with pytest.raises(UsageError, match=r"model-config\.json is missing"):
        project_model(project)


def test_a_config_does_not_choose_the_attention_code(model_from):
    source = model_from("llama", attn_implementation="flash_attention_2")
    assert "flash" not in dump_config(source)
    assert build_twin(source).config._attn_implementation == "sdpa"


def test_only_a_default_config_that_is_unusable_is_completed():
    assert resolve_model("ministral").config.head_dim == 128
    assert resolve_model("bert").config.is_decoder is False


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("org/gated", "gated(?s:.*)hf auth login"),
        ("org/absent", "no model org/absent"),
        ("org/adapter", "has no config.json"),
        ("org/down", "Can't reach the Hub.*503"),
        ("org/custom", "--trust-remote-code"),
        ("qwen3-0.6b", "no model(?s:.*)Did you mean the model type qwen3"),
    ],
)
def test_each_answer_of_the_hub_has_its_own_message(typed, message):
    with pytest.raises(UsageError, match=message):
        resolve_model(typed)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("lama", "Did you mean the model type llama"),
        ("  ", "empty"),
        ("./absent", "no file or folder"),
        ("absent.json", "no file or folder"),
        ("~nobody-by-this-name/model", "no file or folder"),
        (".", "has no config.json"),
        ("a/b/c", "isn't a model type, a Hub id or a path"),
        ("x" * 300, "isn't a model type, a Hub id or a path"),
        ("http://127.0.0.1:1/org/model", "isn't the address of a model"),
        ("https://huggingface.co/datasets/org/data", "isn't the address of a model"),
        ("https://huggingface.co/org/model/tree/step-10", "revision step-10"),
    ],
)
def test_a_bad_name_is_refused_without_asking_the_hub(typed, message, hub):
    with pytest.raises(UsageError, match=message):
        resolve_model(typed)
    assert hub.asked == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "isn't valid JSON"),
        ("[]", "no model_type"),
        ('{"model_type": "lama"}', "Did you mean llama"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "rejects the config.*hidden_size"),
        ('{"model_type": "llama", "auto_map": "yes"}', "auto_map"),
    ],
)
def test_a_bad_config(text, message, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        resolve_model("bad.json")


def test_a_missing_network_is_not_retried_and_the_cache_stands_in(monkeypatch, caplog):
    resolve_model("org/model")
    cut_network(monkeypatch)
    assert resolve_model("org/model").config.hidden_size == 576
    with pytest.raises(UsageError, match="Can't reach the Hub"):
        resolve_model("org/other")
    assert "Retrying" not in caplog.text


@pytest.mark.parametrize("status, code", [(401, "GatedRepo"), (404, "RepoNotFound")])
def test_a_cached_config_serves_whenever_transformers_would_take_it(hub, status, code):
    resolve_model("org/model")
    hub.refusal = status, code
    assert transformers.AutoConfig.from_pretrained("org/model").hidden_size == 576
    assert resolve_model("org/model").config.hidden_size == 576


def test_a_huge_config_is_not_downloaded(monkeypatch, tmp_path):
    monkeypatch.setattr(config_limits, "MAX_BYTES", 10)
    with pytest.raises(UsageError, match="a config may have"):
        resolve_model("org/model")
    assert not list(tmp_path.glob("cache/**/config.json"))


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    marker = tmp_path / "it-ran"
    folder = save(tmp_path / "custom", CUSTOM)
    (folder / "code.py").write_text(CUSTOM_CODE.format(marker=str(marker)))
    with pytest.raises(UsageError, match="--trust-remote-code"):
        resolve_model(folder)
    also_stock = save(shutil.copytree(folder, tmp_path / "both"), CUSTOM | {"model_type": "llama"})
    assert resolve_model(also_stock).model_class is transformers.LlamaForCausalLM
    assert not marker.exists()

    source = resolve_model(folder, trust_remote_code=True)
    assert marker.exists()
    assert type(build_twin(source).model).__name__ == "HomeModel"
    stored = tmp_path / "model-config.json"
    stored.write_text(dump_config(source))
    with pytest.raises(UsageError, match="Name that folder"):
        project_model(
            SimpleNamespace(
                generated=True, has_own_code=False, model="custom", model_config=stored
            ),
            trust_remote_code=True,
        )


def test_a_type_that_no_auto_class_loads():
    with pytest.raises(Refused, match="No Auto class"):
        resolve_model("llama4_vision_model")
