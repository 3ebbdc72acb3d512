"""The one launcher of child processes. The children here never import torch."""

import os
import signal
import time
from contextlib import closing

import psutil
import pytest
from child_functions import (
    count,
    crash,
    forks,
    noisy,
    parent_pid,
    print_and_exit,
    refuse,
    sleep_after_sending,
)

from kernelgen.core.errors import UsageError
from kernelgen.core.processes import Child, ChildFailed, call_in_child


def test_a_large_result_comes_back_whatever_the_child_prints():
    assert call_in_child(noisy, b"x" * 200_000) == b"x" * 400_000


def test_variables_are_set_and_unset(monkeypatch):
    monkeypatch.setenv("DROPPED", "1")
    assert call_in_child(os.getenv, "DROPPED", environment={"DROPPED": None}) is None
    assert call_in_child(os.getenv, "ADDED", environment={"ADDED": "2"}) == "2"


def test_a_call_that_hangs_or_exits_without_a_result_fails():
    with pytest.raises(ChildFailed) as hang:
        call_in_child(time.sleep, 60, timeout=0.1)
    with pytest.raises(ChildFailed) as early:
        call_in_child(os._exit, 0)
    assert hang.value.timed_out and not early.value.timed_out


def test_what_a_child_printed_before_it_died_is_kept():
    with pytest.raises(ChildFailed) as died:
        call_in_child(print_and_exit, environment={"PYTHONUNBUFFERED": None})
    assert "last words" in died.value.output


def test_a_warm_child_outlives_every_kind_of_failure():
    with closing(Child(warm_up=forks)) as child:
        first = list(child.stream(parent_pid))
        with pytest.raises(UsageError, match="Ask nicely"):
            list(child.stream(refuse))
        with pytest.raises(ChildFailed) as crashed:
            list(child.stream(crash))
        with pytest.raises(ChildFailed) as raised:
            list(child.stream(count, "three"))
        first_error = raised.value.output
        with pytest.raises(ChildFailed) as raised:
            list(child.stream(count, "three"))
        assert raised.value.output == first_error
        assert list(child.stream(count, 3)) == [0, 1, 2]
        assert list(child.stream(parent_pid)) == first != [os.getpid()]
    assert crashed.value.exit_code == -signal.SIGKILL
    assert raised.value.last_lines(1).startswith("TypeError")


def test_a_stream_that_is_abandoned_is_stopped_and_the_next_one_is_clean():
    with closing(Child(warm_up=forks)) as child:
        with closing(child.stream(sleep_after_sending)) as pids:
            server = next(pids)
        assert not psutil.pid_exists(server)
        assert list(child.stream(count, 2)) == [0, 1]
