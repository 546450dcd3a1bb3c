"""What rank 0 makes of several ranks' tiers."""

from tf_actor.actors.fleet.storage import common_storage, common_transfer
from tf_actor.protocol.messages.to_coordinator import Moved
from tf_actor.protocol.messages.to_supervisor import Allocated
from tf_actor.protocol.tiers import Storage


def test_only_what_every_rank_has_is_used():
    first = Allocated(storage=(Storage("host", 9, (1,)), Storage("disk", 100, (4, 1), [b"a", b"b", b"c"])))
    second = Allocated(storage=(Storage("disk", 80, (3, 2), [b"c", b"a"]),))
    assert common_storage([first, second]) == [Storage("disk", 80, (4, 2), [b"a", b"c"], [b"b"])]


def test_a_transfer_gets_as_far_as_on_the_rank_that_got_least_far():
    ranks = [Moved(5, 0.3, skipped=frozenset([b"a"])), Moved(2, 0.2), Moved(2, 0.1, "lost", "damaged")]
    assert common_transfer(ranks) == Moved(2, 0.3, "lost", "damaged", skipped=frozenset([b"a"]))
