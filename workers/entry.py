"""Where a worker process starts. Rank 0 imports this file, so torch is imported only once it runs."""

import os
import socket
import traceback

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_supervisor import Failed, Hello
from tf_actor.protocol.messages.to_worker import Start, ToWorker
from tf_actor.protocol.system.link import Spoke
from tf_actor.protocol.system.process import follow_parent
from tf_actor.workers.link import LostPeer, WorkerLink


def run_worker(start: Start) -> None:
    follow_parent()
    os.environ.update(start.environment)
    link: WorkerLink = Spoke(start.endpoint, ToWorker, start.secret)
    store = _listen(start.store_host) if start.store_host else None
    link.send(Hello(start.rank, start.life, store.getsockname()[1] if store else 0))
    try:
        from tf_actor.workers.loop import serve

        serve(link, start, store)
    except (OperatorError, LostPeer) as error:
        link.send(Failed(str(error), lost_peer=isinstance(error, LostPeer)))
    except Exception as error:
        traceback.print_exc()
        link.send(Failed(f"{type(error).__name__}: {error}"))
    while True:
        link.receive()  # until killed: an exit would race these last words, and fail the other ranks


def _listen(host: str) -> socket.socket:
    """Left to itself, torch's store would listen on every interface."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
