"""A preparer's entry point. Rank 0 imports this module, so all heavy imports wait for the call."""

import os
import pkgutil
import sys

import msgspec
from msgspec.structs import replace

from tf_actor.protocol.messages.from_preparer import FromPreparer, Loaded, LoadFailed, Prepared
from tf_actor.protocol.messages.to_preparer import BodyPart, ServedModel, ToPreparer
from tf_actor.protocol.system.link import Spoke
from tf_actor.protocol.system.process import follow_parent


def run_preparer(endpoint: str, encoded_model: bytes, niceness: int, kind: str) -> None:
    follow_parent()
    _keep_libraries_light()
    spoke: Spoke[ToPreparer, FromPreparer] = Spoke(endpoint, ToPreparer)
    try:
        preparer = pkgutil.resolve_name(kind)(msgspec.msgpack.decode(encoded_model, type=ServedModel))
        loaded = Loaded(preparer.vocabulary())
    except Exception as error:  # a bad checkpoint makes transformers and tokenizers raise anything
        spoke.send(LoadFailed(str(error) or repr(error)))
        spoke.receive()  # rank 0 ends this process, once it has read why
        return
    spoke.send(loaded)
    del loaded
    os.nice(niceness)  # only now, since start-up waits for the loading
    parts: list[bytes] = []
    while True:
        message = spoke.receive()
        if isinstance(message, BodyPart):
            parts.append(message.data)
        else:
            _send_in_pieces(spoke, preparer.prepare(message, _join_and_clear(parts)))


def _send_in_pieces(spoke: Spoke[ToPreparer, FromPreparer], answer: FromPreparer) -> None:
    if isinstance(answer, Prepared):
        for tile in answer.generation.tiles:
            spoke.send(tile)
        answer = replace(answer, generation=replace(answer.generation, tiles=()))
    spoke.send(answer)


def _join_and_clear(parts: list[bytes]) -> bytes:
    body = b"".join(parts)
    parts.clear()
    return body


def _keep_libraries_light() -> None:
    os.environ.update(
        TOKENIZERS_PARALLELISM="false", OPENBLAS_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error"
    )
    # transformers imports torch wherever it is installed, which triples our start-up time and memory.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
