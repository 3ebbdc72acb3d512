"""What a package makes of its card's table."""

import json
import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelgen.templates.package._support import card_table
from kernelgen.templates.package._support.card_table import every, tuned


def candidates(k, **_):
    return [tile for tile in every(BLOCK=(32, 64)) if k % tile["BLOCK"] == 0]


@tuned(candidates, near=["rows", "k"])
def rule(rows, k, dtype, device):
    return {"BLOCK": 16 if rows != 50 else 8}


def entry(rows, block=None):
    used = {"use": {"BLOCK": block}} if block else {}
    return {"for": {"rows": rows, "k": 128, "dtype": "16 bits"}, **used}


def block(rows, k=128, dtype=torch.bfloat16):
    return rule(rows, k, dtype, 0)["BLOCK"]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes this card's table, in a package of one file."""

    def forget():
        card_table._table.cache_clear()
        card_table._has_tables.cache_clear()

    def write(*entries, edit=lambda text: text.encode()):
        table = {"code": card_table.code_digest(), "rules": {f"{__name__}.rule": entries}}
        card_table.table_path(0).write_bytes(edit(json.dumps(table, indent=1)))
        forget()

    (tmp_path / "kernel.py").write_text("A = 1\nB = 2\n")
    (tmp_path / "_tuned").mkdir()
    monkeypatch.setattr(card_table, "PACKAGE", tmp_path)
    monkeypatch.setattr(card_table, "TABLES", tmp_path / "_tuned")
    yield write
    forget()


def test_an_entry_serves_nearby_sizes_and_the_one_above_goes_first(write):
    write(entry(16, 32), entry(32), entry(64, 64))
    found = {rows: block(rows) for rows in (8, 9, 16, 17, 32, 33, 64, 80, 81)}
    assert found == {8: 16, 9: 32, 16: 32, 17: 16, 32: 16, 33: 64, 64: 64, 80: 64, 81: 16}


def test_an_entry_is_only_for_the_calls_that_it_is_safe_for(write):
    write(entry(64, 64))
    assert block(64, dtype=torch.float16) == 64
    assert block(64, dtype=torch.float32) == 16
    assert block(64, k=96) == 16  # which 64 doesn't divide
    assert block(50) == 8  # the entry never beat this answer


def test_whatever_a_table_holds_only_a_candidate_or_the_rule_is_used(write):
    sizes = st.integers(-1, 200) | st.sampled_from([None, "64", 1.5, [64]])

    @given(st.lists(st.tuples(sizes, st.sampled_from([3, 32, 64]))), *[st.integers(1, 200)] * 2)
    def check(entries, rows, k):
        write(*(entry(*each) for each in entries))
        allowed = [rule.__wrapped__(rows, k, None, 0), *candidates(k)]
        assert {"BLOCK": block(rows, k)} in allowed

    check()


def test_another_cards_table_isnt_used(write):
    write(entry(64, 64))
    card_table.table_path(0).rename(card_table.TABLES / "another-card.json")
    assert block(64) == 16


def test_an_edit_to_the_kernels_outdates_a_table(write, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("kernelgen"), "propagate", True)
    write(entry(64, 64))
    (tmp_path / "kernel.py").write_text("A = 1\nB = 3\n")
    assert block(64) == 16
    assert "is older than the kernels" in caplog.text


def test_files_that_windows_saved_keep_the_table(write, tmp_path):
    write(entry(64, 64), edit=lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "kernel.py").write_bytes("A = 1\r\nB = 2\r\n".encode("utf-8-sig"))
    assert block(64) == 64


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: b"",
        lambda text: b"[]",
        lambda text: b"\xff" + text.encode(),
        lambda text: text[:-20].encode(),
        lambda text: text.replace('"for"', '"four"').encode(),
    ],
)
def test_a_broken_table_leaves_the_rules(write, edit):
    write(entry(64, 64), edit=edit)
    assert block(64) == 16
