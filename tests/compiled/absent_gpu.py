"""Compile what a worker would launch, for a GPU that is not there, and print a `Report` as JSON.

The real runner drives the real back end over tensors without memory. A model whose layers repeat gets only two.
"""

import math
import sys
from functools import cache, partial
from itertools import product
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.compiled.machine_code import describe_variant
from tests.compiled.report import Launch, Report, Stage
from tests.compiled.targets import CHUNK_ROWS, CONTEXT, GPUS, MODELS, SLOTS
from tf_actor.protocol.families.deepseek.shape import DeepSeekSpec
from tf_actor.protocol.families.drafters import plan_drafter
from tf_actor.protocol.families.spec import MAX_SCORED_ROWS
from tf_actor.protocol.families.state import LONGEST_DRAFT
from tf_actor.protocol.messages.generation import Tile
from tf_actor.protocol.messages.to_worker import NO_GUESS, Encode, Load, Reading, Round, Rows, Slice
from tf_actor.protocol.settings import ModelSettings, SchedulerSettings, Settings
from tf_actor.workers import peers, runner
from tf_actor.workers.formats import exl3
from tf_actor.workers.formats.fp8 import Fp8Format
from tf_actor.workers.formats.grouped import GroupedFormat
from tf_actor.workers.formats.mxfp4 import Mxfp4Format
from tf_actor.workers.formats.nvfp4 import Nvfp4Format
from tf_actor.workers.kernels.cuda.backend import CudaKernels
from tf_actor.workers.kernels.cuda.executors import WARP_GROUP_GENERATIONS, Executor
from tf_actor.workers.kernels.cuda.launching import variant_of

_DRAFT_ROWS, _LAYERS_OF_EVERY_KIND = 32, 2
_WEIGHTS = "weight", "words", "scales", "zeros"
_ACTIVATIONS = (
    "x",
    "out",
    "qkv",
    "queries",
    "parts",
    "gates",
    "ups",
    "rotated",
    "residuals",
    "update",
    "pairs",
)


class AbsentGpu(Executor):
    device = torch.device("meta")

    def __init__(self, gpu):
        self.processors, self.has_warp_groups = gpu.processors, gpu.capability // 10 in WARP_GROUP_GENERATIONS

    def free_bytes(self):
        return 0

    def enqueue(self, step):
        step()

    def record(self, calls):
        return calls

    def download(self, source):
        return torch.zeros(source.shape, dtype=source.dtype)


class Observer:
    """Stands in for Triton's launch, and for the collective."""

    def __init__(self):
        self.variants, self.stages = [], [Stage()]
        self._indexes, self._hashes, self._run = {}, {}, JITFunction.run

    def launch(self, function, *arguments, grid, warmup, **constants):
        kernel = self._run(function, *arguments, grid=grid, warmup=True, **constants)
        named = dict(zip(function.arg_names, arguments, strict=False)) | constants
        key, _ = variant_of(function, arguments, constants)
        assert self._hashes.setdefault(key, kernel.hash) == kernel.hash, (
            "a direct launch would take another variant"
        )
        if kernel.hash not in self._indexes:
            self._indexes[kernel.hash] = len(self.variants)
            self.variants.append(describe_variant(kernel, named))
        rows = named["rows"] if kernel.name.startswith("multiply") else 0
        sizes = _bytes_of(named, _WEIGHTS) if rows else 0, _bytes_of(named, _ACTIVATIONS)
        launch = Launch(self._indexes[kernel.hash], math.prod(grid), rows, (*grid, 1)[1], *sizes)
        self.stages[-1].launches.append(launch)

    def gather(self, whole, mine):
        self.stages[-1].collectives.append(whole.nbytes - mine.nbytes)

    def stages_of(self, worker, rows):
        def begin_stage(run, *arguments):
            self.stages.append(Stage())
            return run(*arguments)

        self.stages, model = [Stage()], worker.model
        steps = {name: partial(begin_stage, getattr(model, name)) for name in ("run_layer", "logits")}
        with mock.patch.multiple(model, **steps):
            worker.run(Round(0, [rows]) if rows.count == 1 else Slice(0, 0, worker.load.spec.layers, [rows]))
        return self.stages


def _bytes_of(arguments, names):
    return sum(arguments[name].nbytes for name in names if isinstance(arguments.get(name), torch.Tensor))


def one_for_each_shape(owner, name):
    """Making up thousands of experts one by one takes minutes, even without their memory."""
    make = cache(getattr(owner, name))

    def nameless(*arguments):
        return make(*("" if isinstance(each, str) else each for each in arguments))

    return mock.patch.object(owner, name, nameless)


def make_runner(model, gpu):
    spec = model.spec if isinstance(model.spec, DeepSeekSpec) else model.with_layers(_LAYERS_OF_EVERY_KIND)
    settings = Settings(
        ModelSettings(max_model_len=CONTEXT, quantization=model.quantization),
        scheduler=SchedulerSettings(parallel=SLOTS, max_num_batched_tokens=CHUNK_ROWS),
    )
    drafter = plan_drafter(spec, model.drafter, settings)
    sizes = CONTEXT, SLOTS, CHUNK_ROWS, 4 * CHUNK_ROWS
    load = Load(
        "",
        spec,
        *sizes,
        0,
        draft_rows=_DRAFT_ROWS,
        quantization=model.quantization,
        kv_cache_dtype=model.kv_cache_dtype,
        load_format="dummy",
        drafter=drafter,
    )
    with (
        one_for_each_shape(Fp8Format, "random"),
        one_for_each_shape(Mxfp4Format, "random"),
        one_for_each_shape(Nvfp4Format, "random"),
        one_for_each_shape(GroupedFormat, "random"),
        one_for_each_shape(exl3, "random_trellis"),
    ):
        worker = runner.Runner(
            CudaKernels(AbsentGpu(gpu)), load, peers=peers.Peers(model.ranks - 1, model.ranks)
        )
    assert not worker.drafter_problem, worker.drafter_problem
    if worker.model.inputs.layers:
        worker.model.inputs.upload = lambda layer, groups: None
    return worker


def serve_all_sorts(worker):
    layers = worker.load.spec.layers
    for rows in (1, 2, 16, 17, 33, 64, 65, 129, 256, 257, 385, 513, 1000, 1025, CHUNK_ROWS):
        worker.run(Slice(0, 0, layers, [Rows(0, 0, rows, True, scored=min(rows - 1, MAX_SCORED_ROWS))]))
        worker.run(Slice(0, 0, 1, [Rows(0, 100_001, rows, True)]))
        worker.run(Slice(0, 1, layers, [Rows(0, 100_001, rows, True)]))
    for streams in (1, 3, 17, SLOTS):
        draft = (1,) * min(LONGEST_DRAFT, _DRAFT_ROWS // streams)
        worker.run(Round(0, [Rows(slot, 7 * slot, 1, True) for slot in range(streams)]))
        riders = [Rows(slot, 100_001, 1, True) for slot in range(1, streams)]
        worker.run(Slice(0, 0, layers, [*riders, Rows(0, 0, 100, True)], riders=len(riders)))
        worker.run(Round(0, [Rows.of_round(slot, 9, draft) for slot in range(streams)]))
        worker.run(
            Slice(0, 0, layers, [Rows(slot, 100_001 * (slot % 2), 3, slot > 0) for slot in range(streams)])
        )


def draft_all_sorts(worker, seating):
    for streams, wanted in product((1, 2, 3, 5, 17, seating.seats), (1, 2, 5, 16, 17, 40, 100, seating.rows)):
        streams = min(streams, seating.seats)
        count, most = (
            min(wanted, seating.rows // streams),
            min(seating.drafting.longest, _DRAFT_ROWS // streams),
        )
        for guesses in {0, 1, most}:
            readings = [Reading(slot, slot, 7, 1000 - count, count, guesses) for slot in range(streams)]
            groups = [Rows.of_round(slot, 999, (NO_GUESS,) * guesses) for slot in range(streams)]
            worker.run(Round(0, groups, readings=readings))


def encode_all_sorts(worker, vision):
    """Tasks of many lengths begin and end tiles of many sizes, which do not start their slot's room."""
    for tokens, steps in product((1, 7, 65, 391, vision.most_tokens - 3), (1, 3, 13, 40, 130, 600)):
        tile, every = (
            Tile(0, tokens, b"", bytes(vision.bytes_of(tokens)), place=3),
            range(vision.steps_for(tokens)),
        )
        for span in every[:steps], every[vision.stage_steps(tokens) :][:steps], every[-steps:]:
            worker.run(Encode.of(0, 1, tile, vision, span))


def report_on(model, gpu):
    observer, target = Observer(), GPUTarget("cuda", gpu.capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    with (
        mock.patch.object(
            JITFunction, "run", lambda *arguments, **named: observer.launch(*arguments, **named)
        ),
        mock.patch.object(peers, "_all_gather", observer.gather),
    ):
        worker = make_runner(model, gpu)
        worker.allocate(100)
        worker.warm_up()
        warm = len(observer.variants)
        serve_all_sorts(worker)
        if drafter := worker.load.drafter:
            draft_all_sorts(worker, drafter.seating)
        if vision := worker.load.spec.vision:
            encode_all_sorts(worker, vision)
        worker.replays = False
        stages = [observer.stages_of(worker, Rows(0, 0, rows, True)) for rows in (1, CHUNK_ROWS)]
    repeats = model.spec.layers // worker.load.spec.layers
    stages = [[first, *layers * repeats, last] for first, *layers, last in stages]
    return Report(observer.variants, observer.variants[warm:], *stages)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(report_on(MODELS[sys.argv[1]], GPUS[sys.argv[2]])))
