"""What a node knows of itself. Rank 0 judges every node's facts alike."""

import os
import platform
from importlib.metadata import version

from msgspec import Struct

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system.network import Link, link_towards, link_variables
from tf_actor.recipes.setup.devices import Gpu, torch_has_cuda, visible_gpus
from tf_actor.recipes.setup.preflight.nccl import Version, nccl_version
from tf_actor.recipes.setup.preflight.tables import StoredTables, stored_tables
from tf_actor.recipes.setup.weights import StoredWeights, download_space, is_folder_name, stored_weights


class Question(Struct, frozen=True):
    model: str
    cuda: bool
    head: str | None
    """The first node's address, if there are others to reach it."""
    engram: str | None = None
    is_dummy: bool = False
    """With random weights, no node looks for any."""
    uses_nccl: bool = False
    revision: str | None = None
    drafter_folder: str | None = None


class NodeFacts(Struct, frozen=True):
    version: str
    memory: int
    gpus: list[Gpu]
    torch_has_cuda: bool
    weights: StoredWeights
    download_space: tuple[str, int] | None
    """It is None if nothing could need a download."""
    link: Link | str | None
    """Text says why there is none."""
    link_overrides: dict[str, str]
    """Holds those of the link's variables that the operator has set."""
    tables: StoredTables = StoredTables()
    needs_new_nccl: bool = False
    nccl: Version | None = None
    """It is looked for only where it matters, since the library is large."""
    lacks_drafter: bool = False


def gather_facts(question: Question, free_memory: int) -> NodeFacts:
    weights = StoredWeights() if question.is_dummy else stored_weights(question.model, question.revision)
    link = _find_link(question.head) if question.head else None
    variables = link_variables(link) if isinstance(link, Link) else {}
    has_weights = question.is_dummy or weights.complete or is_folder_name(question.model)
    needs_new_nccl = question.uses_nccl and platform.machine() == "aarch64"
    drafter = question.drafter_folder
    return NodeFacts(
        version=version("tf-actor"),
        memory=free_memory,
        gpus=visible_gpus() if question.cuda else [],
        torch_has_cuda=torch_has_cuda(),
        weights=weights,
        download_space=None if has_weights and not question.engram else download_space(),
        link=link,
        link_overrides={name: os.environ[name] for name in variables if os.environ.get(name)},
        tables=stored_tables(question.engram) if question.engram else StoredTables(),
        needs_new_nccl=needs_new_nccl,
        nccl=nccl_version() if needs_new_nccl else None,
        lacks_drafter=drafter is not None and not stored_weights(drafter).size,
    )


def _find_link(head: str) -> Link | str:
    try:
        return link_towards(head)
    except OperatorError as error:
        return str(error)
