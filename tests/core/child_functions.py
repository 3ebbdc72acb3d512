"""What test_processes.py runs in child processes."""

import os
import signal
import time

from kernelgen.core.errors import UsageError


def forks():
    return True


def noisy(data):
    print("noise", flush=True)
    return data * 2


def count(send, stop):
    for number in range(stop):
        send(number)


def parent_pid(send):
    send(os.getppid())


def refuse(send):
    raise UsageError("No.", "Ask nicely.")


def crash(send):
    os.kill(os.getpid(), signal.SIGKILL)


def sleep_after_sending(send):
    parent_pid(send)
    time.sleep(60)


def print_and_exit():
    print("last words")
    os._exit(1)
