"""A push meets a failure at each of its requests, another push, and each refusal of the Hub."""

import itertools
from contextlib import suppress
from dataclasses import replace
from email.utils import formatdate

import pytest
from huggingface_hub import constants
from loopback_hub import READ_ONLY_TOKEN, STRANGER_TOKEN, TOKEN, bad_gateway, error
from tiny_package import (
    REPO,
    REPORT,
    answer_of,
    build_files,
    look,
    release_of,
    send,
    variant_like,
    with_files,
)

from kernelgen import KernelgenError, UsageError
from kernelgen.hub.failures import PAUSES, Conflict, HubError
from kernelgen.publishing.publish import publish

pytestmark = pytest.mark.usefixtures("pauses")
COMPILED = "torch-stable-abi210-cu130-s390x-linux"  # which the loader takes nowhere we run


def refused(apply):
    return error(403, "Forbidden")


def dropped(apply):
    apply()


def html_502(apply):
    return bad_gateway()


def landed_504(apply):
    apply()
    return error(504, "Gateway Timeout")


def at_request(hub, number, fault):
    count = itertools.count()
    hub.intercept = lambda request, apply: fault(apply) if next(count) == number else apply()


def at_first(hub, words, fault):
    """`fault` at the first request whose method and path hold `words`."""

    def intercept(request, apply):
        if words not in str(request):
            return apply()
        hub.intercept = None
        return fault(apply)

    hub.intercept = intercept


def always(hub, words, response):
    hub.intercept = lambda request, apply: response if words in str(request) else apply()


@pytest.mark.thorough
@pytest.mark.parametrize("update", [False, True], ids=["first", "update"])
@pytest.mark.parametrize("fault", [refused, dropped, html_502, "ctrl-c"])
def test_a_fault_at_any_request_leaves_the_version_whole(hub, old, new, update, fault, clock):
    new = with_files(new, variant_like(new, COMPILED))  # so that a large file is uploaded too
    if update:
        send(old)
        assert answer_of() == "old"
    before = {branch: hub.files(REPO, branch) for branch in ("v1", "main") if update}

    def start_afresh():
        hub.forget()
        for branch, files in before.items():
            hub.put(REPO, branch, files)

    start_afresh()
    send(new)
    requests, whole = list(hub.requests), hub.files(REPO, "v1")
    assert answer_of() == "new"
    assert {"PUT", "POST", "HEAD" if update else "DELETE"} <= {r.method for r in requests}

    def interrupt(seconds):
        raise KeyboardInterrupt

    if fault == "ctrl-c":  # the request is applied, and the push never learns of it
        clock.sleep = interrupt
    for number, request in enumerate(requests):
        start_afresh()
        at_request(hub, number, dropped if fault == "ctrl-c" else fault)
        if fault in (dropped, html_502):
            assert send(new).status == "published", request
        else:
            with suppress(HubError if fault is refused else KeyboardInterrupt):
                send(new)
        assert len(hub.requests) > number
        hub.intercept = None
        send(new)

        # Every state that v1 was ever in is one of the two that the loader took above.
        repo = hub.repo(REPO)
        states = [repo.commits[sha] for branch, sha in repo.history if branch == "v1"]
        assert states == [before.get("v1"), whole][not update :], request
        assert set(repo.branches) == {"main", "v1"}, request
        assert hub.files(REPO, "main")["README.md"] == whole["README.md"], request


@pytest.mark.parametrize("update", [False, True], ids=["first", "update"])
def test_of_two_racing_pushes_the_later_is_told(hub, new, update, tmp_path):
    # The same file names throughout: deleting a file twice would give the race away by itself.
    old = release_of(tmp_path / "old")
    rival = release_of(tmp_path / "rival", "rival")
    outcomes = set()
    for number in itertools.count():
        hub.forget()
        if update:
            send(old)
        ours, theirs = look(new), look(rival)
        results = {}

        def finish(name, cleared, results=results):
            try:
                results[name] = publish(cleared, REPORT).status
            except Conflict:
                results[name] = "told"

        def cut_in(apply, theirs=theirs):
            finish("rival", theirs)
            return apply()

        at_request(hub, number, cut_in)
        finish("new", ours)
        hub.intercept = None
        if "rival" not in results:
            break
        assert sorted(results.values()) == ["published", "told"], number
        winner = new if results["new"] == "published" else rival
        assert build_files(hub.files(REPO, "v1")) == winner.files
        assert hub.files(REPO, "main")["README.md"] == hub.files(REPO, "v1")["README.md"]
        assert set(hub.repo(REPO).branches) == {"main", "v1"}
        outcomes.add(results["new"])
    assert outcomes == {"published", "told"}


def test_a_push_that_lands_while_ours_is_retried_is_not_overwritten(hub, old, new):
    def cut_in(apply):
        hub.put(REPO, "v1", {"build/torch-cpu/layers.py": b"# theirs"})
        return bad_gateway()

    send(old)
    at_first(hub, "/commit/v1", cut_in)
    with pytest.raises(Conflict, match="Someone else pushed to v1"):
        send(new)
    assert hub.files(REPO, "v1")["build/torch-cpu/layers.py"] == b"# theirs"


def test_an_edit_of_the_front_page_during_the_push_survives(hub, old):
    def cut_in(apply):
        hub.put(REPO, "main", {"README.md": b"Mine."})
        return apply()

    at_first(hub, "/commit/main", cut_in)
    assert send(old).main_readme == "kept"
    assert hub.files(REPO, "main")["README.md"] == b"Mine."


def test_a_commit_that_landed_behind_a_504_is_not_sent_again(hub, old, new):
    send(old)
    at_first(hub, "/commit/v1", landed_504)
    assert send(new).commit == hub.repo(REPO).branches["v1"]
    assert sum("/commit/v1" in request.path for request in hub.requests) == 1


def test_a_commit_that_lands_late_is_not_taken_for_a_rivals(hub, old, new):
    def stall(apply_late):
        at_first(hub, "/commit/v1", lambda apply: apply_late() and apply())
        return error(504, "Gateway Timeout")

    send(old)
    at_first(hub, "/commit/v1", stall)
    assert send(new).commit == hub.repo(REPO).branches["v1"]
    assert answer_of() == "new"


@pytest.mark.parametrize("fault", [dropped, html_502, landed_504])
def test_a_retry_opens_no_second_pull_request(hub, old, new, fault):
    send(old)
    at_first(hub, "/commit/v1", fault)
    assert send(new, create_pr=True).url.endswith("/discussions/1")
    assert len(hub.repo(REPO).pull_requests) == 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, 1),
        ({"Retry-After": "40"}, 40),
        ({"Retry-After": formatdate(1_000_060, usegmt=True)}, 60),
        ({"Retry-After": "soon"}, 1),
        ({"RateLimit": '"api";r=0;t=55'}, 55),
    ],
)
def test_the_pause_is_the_one_asked_for(hub, old, pauses, headers, seconds, clock):
    clock.time = lambda: 1_000_000
    at_first(hub, "/repos/create", lambda apply: error(429, "Slow down", headers=headers))
    assert send(old).status == "published"
    assert pauses == [seconds]


@pytest.mark.parametrize(
    ("response", "message", "waits"),
    [
        (error(503, "Busy"), r"503 \(Busy\)", PAUSES),
        (bad_gateway(), "a gateway's error page", PAUSES),
        (None, "the connection to the Hub failed", PAUSES),
        (error(429, "Slow down", headers={"Retry-After": "3600"}), "asks you to wait 3600 s", ()),
    ],
)
def test_retries_end(hub, old, pauses, response, message, waits):
    always(hub, "/validate-yaml", response)
    with pytest.raises(HubError, match=rf"(?s){message}.*Run the same command again"):
        send(old)
    assert pauses == list(waits)
    assert hub.files(REPO, "v1") is None


@pytest.mark.parametrize(
    ("token", "exists", "fix"),
    [
        ("hf_expiredToken", False, "hf auth login"),
        (TOKEN, False, 'Ask for "Kernels Creation" at https://huggingface.co/settings/account'),
        (READ_ONLY_TOKEN, True, "read-only, or the repo isn't yours"),
        (STRANGER_TOKEN, True, "--create-pr"),
    ],
)
def test_a_refusal_names_its_fix_and_not_the_token(hub, old, new, pauses, token, exists, fix):
    if exists:
        send(old)
    hub.may_create_kernels = False
    hub.log_in(token)
    with pytest.raises(HubError, match=fix) as caught:
        send(new)
    assert token not in str(caught.value) and not pauses


def test_someone_elses_private_repo(hub, old):
    hub.create(REPO, private=True)
    hub.log_in(STRANGER_TOKEN)
    with pytest.raises(HubError, match="must also be able to write, as that owner"):
        send(old)


def test_a_refused_large_file(hub, old):
    always(hub, "PUT /storage", error(403, "Quota exceeded"))
    with pytest.raises(HubError, match=r"(?s)Quota exceeded.*storage quota"):
        send(with_files(old, variant_like(old, COMPILED)))
    assert hub.files(REPO, "v1") is None


def test_refused_front_matter(hub, old):
    card = old.card.replace("license: mit", "license: My Own")
    with pytest.raises(KernelgenError, match=r"(?s)known licence.*front matter of CARD\.md"):
        send(replace(old, card=card))


def test_offline_mode(old, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="Unset HF_HUB_OFFLINE"):
        send(old)
