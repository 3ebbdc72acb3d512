"""A Hub that is silent or out of reach, and errors that come through Xet."""

import random

import pytest
from huggingface_hub import close_session, constants, get_session
from huggingface_hub.utils import _http
from kernels import get_kernel, get_local_kernel
from loopback_hub import READ_ONLY_TOKEN, bad_gateway, error
from tiny_package import REPO, release_of, send, variant_like, with_files, write_project

import kernelgen
from kernelgen import UsageError
from kernelgen.hub import failures, time_limits
from kernelgen.hub.failures import PAUSES, HubError, Unreachable, retrying
from kernelgen.hub.remote import Remote
from kernelgen.loading.package import open_package

pytestmark = pytest.mark.usefixtures("pauses")
COMPILED = "torch-stable-abi210-cu130-s390x-linux"
BINARY = f"build/{COMPILED}/_tiny.so"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(time_limits, "READ_SILENCE", 0.5)


def on(hub, words, answer, times=1000):
    """`answer()` replaces the next `times` responses to requests that hold `words`."""
    left = iter(range(times, 0, -1))
    hub.intercept = lambda request, apply: (
        answer() if words in str(request) and next(left, 0) else apply()
    )


def answer_in(package):
    return get_local_kernel(package.root).layers.Norm().forward(None)


def opened(version=None, repo=REPO, **options):
    return open_package(repo, version=version, trust_remote_code=True, **options)


def test_the_test_client_waits_as_long_as_the_real_one():
    with _http.default_client_factory() as real:
        assert get_session().timeout == real.timeout


def test_every_request_has_a_time_limit(hub, old, new, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    limits = {}

    def record(request):
        limits[f"{request.method} {request.url.path}"] = request.extensions["timeout"].values()

    get_session().event_hooks["request"].append(record)
    send(old)
    send(with_files(new, variant_like(new, COMPILED)))
    send(old, create_pr=True)
    opened()
    kernelgen.doctor()
    assert {name.split()[0] for name in limits} == {"GET", "HEAD", "POST", "PUT", "DELETE"}
    for name, phases in limits.items():
        assert all(0 < s <= (20 if name.startswith(("GET", "HEAD")) else 120) for s in phases), name
    get_session().get(f"{hub.url}/api/whoami-v2")
    assert set(limits["GET /api/whoami-v2"]) == {None}  # the user's own requests are as they were


def test_a_client_that_is_replaced_midway_has_the_limit_too(hub, impatient):
    on(hub, "", hub.stay_silent)
    with pytest.raises(Unreachable, match="silent"):
        retrying("ask", lambda: close_session() or get_session().get(f"{hub.url}/"), once=True)


@pytest.mark.parametrize("command", ["push", "check"])
def test_a_silent_hub_is_asked_twice(hub, impatient, tmp_path, command):
    on(hub, "", hub.stay_silent)
    with pytest.raises(Unreachable, match=r"look up owner/tiny: the Hub was silent for 0\.5 s"):
        if command == "push":
            kernelgen.push(REPO, write_project(tmp_path / "tiny"))
        else:
            kernelgen.check(REPO, trust_remote_code=True)
    assert sum(REPO in request.path for request in hub.requests) == 2


def test_doctor_gives_up_on_a_silent_hub(hub, impatient):
    on(hub, "", hub.stay_silent)
    assert (
        "unconfirmed. Couldn't confirm it: the Hub was silent"
        in kernelgen.doctor().pieces[-1].detail
    )


def test_the_clients_own_retries_dont_multiply_a_silence(hub, old, request):
    send(old)
    remote = Remote(REPO)
    request.getfixturevalue("impatient")
    hub.requests.clear()
    on(hub, "/tree/", hub.stay_silent)
    with pytest.raises(Unreachable, match="silent"):
        remote.commit_at("v1")
    assert len(hub.requests) == 2


@pytest.fixture
def large(hub, old):
    hub.create(REPO)
    hub.use_xet()
    binary = {BINARY: random.Random(0).randbytes(1000)}
    return with_files(old, variant_like(old, COMPILED) | binary)


@pytest.mark.parametrize(
    ("words", "response"),
    [
        ("xet-write-token", error(503, "Busy")),
        ("xet-write-token", None),
        ("/xorbs/", error(429, "Slow")),
        ("/v1/shards", bad_gateway()),
    ],
)
def test_a_passing_failure_in_xet_is_retried(hub, large, pauses, words, response):
    on(hub, words, lambda: response, times=2)
    assert send(large).status == "published"
    assert hub.files(REPO, "v1")[BINARY] == large.files[BINARY] and pauses == [1, 2]


@pytest.mark.parametrize(
    ("words", "status", "fix", "waits"),
    [
        ("xet-write-token", 401, "hf auth login", ()),
        ("xet-write-token", 403, "read-only, or the repo isn't yours", ()),
        ("/xorbs/", 403, "storage quota", ()),
        ("xet-write-token", 503, "Run the same command again", PAUSES),
    ],
)
def test_a_refusal_in_xet_gets_its_own_advice(hub, large, pauses, words, status, fix, waits):
    on(hub, words, lambda: error(status, "No"))
    with pytest.raises(HubError, match=f"(?s)the Hub answered {status}.*{fix}") as caught:
        send(large)
    assert caught.value.status == status and pauses == list(waits)
    assert hub.files(REPO, "v1") is None and hub.url not in str(caught.value)


@pytest.mark.thorough
def test_a_silent_xet_is_asked_twice(hub, large, monkeypatch):
    on(hub, "xet-write-token", hub.stay_silent)
    for module in (time_limits, failures):
        monkeypatch.setattr(module, "WRITE_SILENCE", 3)
    with pytest.raises(Unreachable, match="storage for large files didn't answer"):
        send(large)
    assert sum("xet-write-token" in request.path for request in hub.requests) == 2


def test_a_read_only_token_stops_before_xet(hub, large):
    hub.log_in(READ_ONLY_TOKEN)
    with pytest.raises(HubError, match="read-only"):
        send(large)
    assert not any("xet" in request.path for request in hub.requests)


def test_offline_each_fetched_version_loads_with_its_card(hub, old, tmp_path, monkeypatch):
    send(old)
    send(release_of(tmp_path / "two", "two", version=2))
    opened(1), opened(2)
    hub.requests.clear()
    assert answer_in(opened(1, local_files_only=True)) == "old"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [answer_in(opened(version)) for version in (1, 2, None)] == ["old", "two", "two"]
    assert [use.layer for use in opened(repo=REPO.upper()).uses] == ["Norm"]
    with pytest.raises(UsageError, match="owner/tiny v3 isn't in the cache"):
        opened(3)
    assert not hub.requests


def test_offline_what_the_stock_loader_fetched_loads_too(old, monkeypatch):
    send(old)
    get_kernel(REPO, version=1, trust_remote_code=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answer_in(opened()) == answer_in(opened(1)) == "old"


def test_with_no_network_the_cache_serves_at_once_and_says_so(hub, old, new, pauses, said):
    send(old)
    opened()
    send(new)
    hub.intercept = lambda request, apply: None
    assert answer_in(opened()) == "old" and not pauses and "Using the cached copy" in said.text
    hub.intercept = None
    assert answer_in(opened()) == "new"
    hub.log_in("hf_expired")
    with pytest.raises(HubError, match="hf auth login"):
        opened()


def test_a_download_that_broke_off_is_never_used_offline(hub, old):
    send(old)
    on(hub, "torch-cpu/layers.py", lambda: error(403, "No"))
    with pytest.raises(HubError):
        opened()
    with pytest.raises(UsageError, match="isn't in the cache"):
        opened(local_files_only=True)
