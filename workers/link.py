"""A worker's link to rank 0, and the failure that it reports when another worker is at fault."""

from tf_actor.protocol.messages.to_coordinator import Result
from tf_actor.protocol.messages.to_supervisor import FromWorker
from tf_actor.protocol.messages.to_worker import ToWorker
from tf_actor.protocol.system.link import Spoke

WorkerLink = Spoke[ToWorker, FromWorker | Result]


class LostPeer(Exception):
    """A collective failed."""
