"""Runs every check. Whatever waits for the hub or for another node does so side by side."""

import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil
from msgspec.structs import replace

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.footprint import Footprint
from tf_actor.protocol.families.formats import ROUNDED, Plain
from tf_actor.protocol.families.registry import read_model_spec
from tf_actor.protocol.families.sharding import split
from tf_actor.protocol.settings import ModelSettings, Settings
from tf_actor.protocol.system.concurrency import in_daemon_thread
from tf_actor.protocol.system.placement import place_workers
from tf_actor.protocol.system.process import is_interpreting
from tf_actor.recipes.setup.devices import resolve_device
from tf_actor.recipes.setup.fetching import pin_revision
from tf_actor.recipes.setup.preflight import capacity
from tf_actor.recipes.setup.preflight.access import check_access
from tf_actor.recipes.setup.preflight.cache import check_cache
from tf_actor.recipes.setup.preflight.facts import NodeFacts, Question, gather_facts
from tf_actor.recipes.setup.preflight.findings import Finding
from tf_actor.recipes.setup.preflight.link import check_link, head_address
from tf_actor.recipes.setup.preflight.model import check_drafter, check_dummy_model, check_model, weights_size
from tf_actor.recipes.setup.preflight.nccl import check_nccl
from tf_actor.recipes.setup.preflight.ports import check_ports
from tf_actor.recipes.setup.preflight.remote import ask_node
from tf_actor.recipes.setup.preflight.tables import Tables, check_tables
from tf_actor.recipes.setup.shapes import fetch_shape, known_shape, rank_needs
from tf_actor.recipes.setup.weights import StoredWeights, is_folder_name, stored_folder, stored_weights

HUB_SECONDS = 8
TABLES_SECONDS = 30  # two indexes of some megabytes each
_TYPICAL_MATRIX = 4096, 4096


def preflight(settings: Settings, free_memory: int | None = None) -> list[Finding]:
    """`free_memory` is this node's, for a caller that knows of a container's limit."""
    head, findings = _check_nodes(settings)
    settings = replace(settings, model=_as_it_will_start(settings.model))
    stored, question = _stored_weights(settings.model), _question(settings, head)
    others = settings.cluster.nodes[1:] if settings.cluster.launch == "ssh" else ()
    answers = [in_daemon_thread(partial(ask_node, settings.cluster, node, question)) for node in others]

    weights, about_model = _check_model(settings, stored)
    tables, about_tables = _check_tables(settings, about_model)
    findings += [*about_model, *about_tables, *_check_drafter(settings, about_model)]
    findings += [*check_ports(settings, head), *check_access(settings)]
    check_node = partial(_check_node, settings, question, weights, tables)
    own_ranks, *their_ranks = _ranks_by_node(settings)
    here = gather_facts(question, psutil.virtual_memory().available if free_memory is None else free_memory)
    findings += [*check_node("this machine", own_ranks, here), *check_cache(settings, here.memory)]
    for node, ranks, answer in zip(others, their_ranks, answers, strict=False):
        try:
            facts = answer.result()
        except OperatorError as error:
            findings.append(Finding("problem", "ssh", str(error)))
        else:
            findings.append(Finding("ok", "ssh", f"{node} answers, with tf-actor {facts.version}."))
            findings += check_node(node, ranks, facts)
    return findings


def _as_it_will_start(model: ModelSettings) -> ModelSettings:
    """An update that was cut short goes on, or without a network gives way to an earlier commit.

    Other nodes are only ever told commits, so they are asked about one too.
    """
    stored = _stored_weights(model)
    if stored.folder is None or is_folder_name(model.model):
        return model
    if stored.complete:
        return replace(model, revision=Path(stored.folder).name) if model.revision else model
    try:
        return in_daemon_thread(partial(pin_revision, model)).result(TABLES_SECONDS)
    except (OperatorError, TimeoutError):
        return model  # the finding on the model will say why


def _stored_weights(model: ModelSettings) -> StoredWeights:
    return StoredWeights() if model.is_dummy else stored_weights(model.model, model.revision)


def _question(settings: Settings, head: str | None) -> Question:
    cuda, model = resolve_device(settings.workers.device) == "cuda" and not is_interpreting(), settings.model
    engram = _full_name(model.engram) if model.engram and not model.is_dummy else None
    uses_nccl = cuda and settings.workers.tp > 1
    drafter = settings.named_drafter
    folder = _full_name(drafter) if drafter and is_folder_name(drafter) and not model.is_dummy else None
    return Question(
        _full_name(model.model), cuda, head, engram, model.is_dummy, uses_nccl, model.revision, folder
    )


def _full_name(source: str) -> str:
    """ssh starts in another directory. `Path.expanduser` would raise for an unknown user."""
    return os.path.realpath(os.path.expanduser(source)) if is_folder_name(source) else source  # noqa: PTH111


def _check_nodes(settings: Settings) -> tuple[str | None, list[Finding]]:
    """This also returns the address that other nodes will join, if there are any and it is sound."""
    cluster = settings.cluster
    head, findings = None, []
    try:
        place_workers(settings)
    except OperatorError as error:
        findings.append(Finding("problem", "nodes", str(error)))
    if cluster.nodes:
        try:
            head = head_address(cluster.nodes)
            findings.append(Finding("ok", "nodes", f"The first node, {head}, is this machine."))
        except OperatorError as error:
            findings.append(Finding("problem", "nodes", str(error)))
    is_joined = settings.workers.tp > 1 if cluster.launch == "manual" else len(cluster.nodes) > 1
    return head if is_joined else None, findings


def _ranks_by_node(settings: Settings) -> list[int]:
    """This answers even if --nodes is wrong, so that the other checks go on."""
    cluster = settings.cluster
    if cluster.launch == "manual":
        return [1]
    shares = split(settings.workers.tp, max(len(cluster.nodes), cluster.node_count or 1))
    return [max(1, len(share)) for share in shares]


def _check_model(settings: Settings, stored: StoredWeights) -> tuple[int, list[Finding]]:
    """This also returns the size of its weights, or 0 if that is unknown."""
    model, deadline = settings.model.model, time.monotonic() + HUB_SECONDS
    is_dummy = settings.model.is_dummy
    check = partial(check_dummy_model, settings) if is_dummy else partial(check_model, settings, stored)
    try:
        finding = in_daemon_thread(check).result(HUB_SECONDS)
    except TimeoutError:
        text = f"{model} is unchecked, as it could not be read within {HUB_SECONDS} s. Check the network."
        return 0, [Finding("warning", "model", text)]
    if is_dummy:
        return 0 if finding.level == "problem" else _planned_weights(settings), [finding]
    measured = in_daemon_thread(partial(weights_size, settings.model, stored))
    try:
        return measured.result(max(1, deadline - time.monotonic())), [finding]
    except (OperatorError, TimeoutError) as error:
        if finding.level == "problem":
            return 0, [finding]  # the same cause, most likely
        fault = f"the hub gave no size for {model} ({str(error) or 'no answer'})"
        text = f"Memory and disk are unchecked: {fault}. Compare them with the model's files yourself."
        return 0, [finding, Finding("warning", "model", text)]


def _planned_weights(settings: Settings) -> int:
    return sum(need.weights for need in rank_needs(fetch_shape(settings.model), settings))


def _check_tables(settings: Settings, about_model: list[Finding]) -> tuple[Tables, list[Finding]]:
    if settings.model.is_dummy or any(finding.level == "problem" for finding in about_model):
        return Tables(), []
    try:
        return in_daemon_thread(partial(check_tables, settings.model)).result(TABLES_SECONDS)
    except TimeoutError:
        text = f"The Engram tables and the disk that they need are unchecked after {TABLES_SECONDS} s."
        return Tables(), [Finding("warning", "model", f"{text} Check the network.")]


def _check_drafter(settings: Settings, about_model: list[Finding]) -> Iterator[Finding]:
    if (name := settings.named_drafter) and not any(each.level == "problem" for each in about_model):
        try:
            yield in_daemon_thread(partial(check_drafter, name, settings.model)).result(HUB_SECONDS)
        except TimeoutError:
            yield Finding(
                "warning", "model", f"{name} is unchecked after {HUB_SECONDS} s. Check the network."
            )


def rank_share(settings: Settings) -> float:
    """Return the share of the files' size that one rank loads. A checkpoint that is rounded counts as 16 bits."""
    model = settings.model
    if model.quantization and not model.is_dummy and not _is_quantised(model):
        share = ROUNDED[model.quantization].nbytes(*_TYPICAL_MATRIX) / Plain().nbytes(*_TYPICAL_MATRIX)
        return share / settings.workers.tp
    return 1 / settings.workers.tp


def _is_quantised(model: ModelSettings) -> bool:
    try:
        folder = stored_folder(model.model, model.revision)
        return folder is not None and bool(read_model_spec(folder).formats.quantised)
    except OperatorError:
        return False  # the finding on the model has said why


def _check_node(
    settings: Settings,
    question: Question,
    weights: int,
    tables: Tables,
    node: str,
    ranks: int,
    facts: NodeFacts,
) -> Iterator[Finding]:
    if question.cuda:
        yield from capacity.check_gpus(node, ranks, facts)
    if facts.needs_new_nccl:
        yield from check_nccl(node, facts.nccl)
    if weights:
        loaded = weights if tables.source else max(0, weights - tables.size)  # tables stay on the disk
        yield from _check_memory(settings, loaded * rank_share(settings), node, ranks, facts)
    if weights and not question.is_dummy:
        yield capacity.check_disk(node, facts, question.model, weights, tables)
    if facts.lacks_drafter:
        fault = f"{node} has no drafter's weights in {question.drafter_folder}."
        yield Finding("problem", "disk", f"{fault} Copy the folder to that path.")
    yield from check_link(node, facts, question.cuda)


def _check_memory(
    settings: Settings, rank_weights: float, node: str, ranks: int, facts: NodeFacts
) -> Iterator[Finding]:
    """A node that lacks its GPUs is judged by the host's memory, so that this hides no other fault."""
    if facts.gpus:
        need = _largest_need(settings) or Footprint(int(rank_weights), 0, 0)
        yield from capacity.check_gpu_memory(
            node, ranks, facts, need, settings.workers.gpu_memory_utilization
        )
    else:
        yield capacity.check_host_memory(node, ranks, facts.memory, rank_weights)


def _largest_need(settings: Settings) -> Footprint | None:
    """The dry run's plan, unlike the files' size, leaves out the tensors that are never loaded."""
    try:
        known = known_shape(settings.model)
        return max(rank_needs(known[0], settings), key=lambda need: need.total) if known else None
    except OperatorError:
        return None  # The finding on the model or its drafter has said why.
