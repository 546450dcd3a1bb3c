from tf_actor.actors.preparer.fair_queue import FairQueue
from tf_actor.protocol.messages.to_preparer import Tenant


async def test_keys_take_turns_whatever_names_they_put_under_them():
    queue = FairQueue()
    senders = Tenant("a"), Tenant("a"), Tenant("a/x"), Tenant("a", user="u"), Tenant("b"), Tenant("b")
    for index, tenant in enumerate(senders):
        queue.put(tenant, index)
    assert [await queue.get() for _ in senders] == [0, 4, 2, 5, 3, 1]
    assert len(queue) == 0
