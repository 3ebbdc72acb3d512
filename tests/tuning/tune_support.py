"""A CPU in the GPU's place. Its clock counts programs, so the search's answers are known."""

import json
import math
import os
from functools import partial

import torch

from kernelgen.compat.triton import intercepting_launches, speed_up_interpreter
from kernelgen.core.project import open_project
from kernelgen.tuning.job import Job
from kernelgen.tuning.supervisor import supervise

FATAL_WARPS = 13  # a launch with so many ends the process, as a bad address would


class CountingClock:
    device, dtype, cache_bytes = torch.device("cpu"), torch.float16, 1

    def __init__(self):
        speed_up_interpreter()

    def wait(self):
        pass

    release = wait

    def in_a_graph(self, call, first=None):
        programs = []

        def count(function, args, kwargs, run):
            if kwargs.get("num_warps") == FATAL_WARPS:
                os._exit(139)
            programs.append(math.prod(run.keywords["grid"]))

        with intercepting_launches(count):
            call()
        return 1 + sum(programs)

    eagerly = in_a_graph


def at_shapes(shapes, lora_shapes, *arguments):
    from kernelgen.tuning.workloads import Shape, model_workloads

    return model_workloads(
        *arguments, *([Shape(*s) for s in each] for each in (shapes, lora_shapes))
    )


def tune_on_cpu(root, shapes=None, lora_shapes=(), budget=600):
    workloads = shapes and partial(at_shapes, shapes, lora_shapes)
    return supervise(Job(open_project(root), stopwatch=CountingClock, workloads=workloads), budget)


def entries(tuned, rule):
    return json.loads(tuned.table.read_text())["rules"][rule]
