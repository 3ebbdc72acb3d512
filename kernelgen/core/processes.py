"""Running a function in a child Python process, so that a crash or a hang there is only an error.

The parent writes a pickled function and its arguments to the child's stdin. The child answers on
its stdout with `(kind, value)` pairs: any number of "sent", at most one "refused", and "ended".
Whatever the function prints goes to a file, which `ChildFailed` quotes.
"""

import faulthandler
import gc
import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import psutil

from .errors import KernelgenError, UsageError

T = TypeVar("T")
Send = Callable[[Any], None]
Overrides = Mapping[str, str | None]  # of environment variables; None unsets one


class ChildFailed(Exception):
    """The child crashed, ran out of time, or raised something other than a `KernelgenError`."""

    def __init__(self, exit_code: int, output: str) -> None:
        super().__init__(f"The child process exited with {exit_code}:\n{output}")
        self.exit_code, self.output = exit_code, output

    @property
    def timed_out(self) -> bool:
        return bool(re.search(r"^Timeout \(.*\)!$", self.output, re.M))

    def last_lines(self, count: int) -> str:
        return "\n".join(self.output.strip().splitlines()[-count:])


class Child:
    """A Python process that imports from the same paths as this one. It starts on first use.

    `warm_up` runs once in the process, to do slow imports. If it returns True, each function
    then runs in a fork, and the process is kept. Otherwise each function gets a new process.
    """

    def __init__(
        self, environment: Overrides | None = None, warm_up: Callable[[], bool] | None = None
    ) -> None:
        self._environment, self._warm_up = environment or {}, warm_up
        self._process: Any = None
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def stream(self, function: Callable[..., object], *args: object) -> Generator[Any, None, None]:
        """Start `function(send, *args)` in the child now, and iterate over what it sends.

        A `KernelgenError` there is raised here. Any other failure raises `ChildFailed`.
        """
        self._output.seek(0)  # the child shares this offset
        self._output.truncate()
        self.start()
        self._write((function, args))
        return self._answers()

    def close(self) -> None:
        self.stop()
        self._output.close()

    def start(self) -> None:
        """Start the process if it isn't running, and don't wait for its `warm_up`."""
        if self._process is not None:
            return
        paths = [*filter(None, sys.path), str(Path(__file__).parents[2])]
        variables = {**os.environ, **self._environment}
        variables["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(paths))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", f"from {__name__} import _serve; _serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            pipesize=2**18,  # so that it can work on while nobody reads
            env={name: value for name, value in variables.items() if value is not None},
        )
        self._write(self._warm_up)

    def _write(self, request: object) -> None:
        # Pickled twice, so that the child can read all of it before it starts on slow imports.
        with suppress(BrokenPipeError):  # `_answers` reports a dead child
            pickle.dump(pickle.dumps(request), self._process.stdin)
            self._process.stdin.flush()

    def _answers(self) -> Generator[Any, None, None]:
        kind, refusal = "", None
        try:
            while kind != "ended":
                kind, value = pickle.load(self._process.stdout)
                if kind == "sent":
                    yield value
                elif kind == "refused":
                    refusal = value
        except (EOFError, pickle.UnpicklingError):
            value = self._process.wait()
        finally:
            if kind != "ended":
                self.stop()
        if refusal:
            message, fix, is_usage = refusal
            raise (UsageError if is_usage else KernelgenError)(message, fix)
        if value:
            raise ChildFailed(value, self.output())

    def output(self) -> str:
        """What the last function printed."""
        self._output.seek(0)
        return self._output.read().decode(errors="replace")

    def stop(self) -> None:
        """End whatever it is doing. The next function starts a new process."""
        process, self._process = self._process, None
        if process is None:
            return
        with suppress(BrokenPipeError), process:
            if process.poll() is None:
                for descendant in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        descendant.kill()
                process.kill()


def call_in_child(
    function: Callable[..., T],
    *args: object,
    environment: Overrides | None = None,
    timeout: float | None = None,
) -> T:
    """`function(*args)` in a new process. It fails as `Child.stream` does."""
    with closing(Child(environment)) as child:
        for result in list(child.stream(_send_result, timeout, function, args)):
            return result
        raise ChildFailed(0, child.output())


def set_time_limit(seconds: float | None) -> None:
    """In a child: print the stack and exit, unless this is called again within `seconds`."""
    faulthandler.cancel_dump_traceback_later()
    if seconds is not None:  # the watchdog is a C thread, so it fires even inside native code
        faulthandler.dump_traceback_later(seconds, exit=True)


def _send_result(send: Send, timeout: float | None, function: Any, args: tuple[Any, ...]) -> None:
    set_time_limit(timeout)
    send(function(*args))


def _serve() -> None:
    # The pipes move to new descriptors, so that a `print` or an `input` can't break the protocol.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(kind: str, value: object) -> None:
        answers.write(pickle.dumps((kind, value)))
        answers.flush()

    gc.disable()  # imports make millions of objects, and no garbage
    warm_up = pickle.loads(pickle.load(requests))
    forks = warm_up is not None and warm_up() and sys.platform == "linux"
    with suppress(EOFError):
        while request := pickle.load(requests):
            if not forks or not (pid := os.fork()):
                _run_and_exit(request, answer)
            answer("ended", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _run_and_exit(request: bytes, answer: Callable[[str, object], None]) -> NoReturn:
    try:
        function, args = pickle.loads(request)
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()
        function(lambda value: answer("sent", value), *args)
    except KernelgenError as error:
        answer("refused", (error.message, error.fix, isinstance(error, UsageError)))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
