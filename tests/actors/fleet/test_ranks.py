from tf_actor.actors.fleet.ranks import RemoteRank
from tf_actor.protocol.messages.to_agent import Launch, Welcome
from tf_actor.protocol.messages.to_supervisor import Failed, Fetched


async def test_an_agent_whose_checkpoint_was_not_compared_is_not_launched():
    sent = []

    async def send(message, address):
        sent.append((message, address))

    rank = RemoteRank(1, "", None, send, join_seconds=60)
    await rank.welcome(b"first", Welcome("model", None))
    await rank.hear(Fetched({}))
    await rank.prepare()
    await rank.hear(Failed("it was told to stop"))
    await rank.welcome(b"second", Welcome("model", None))
    await rank.launch(1)
    assert (Launch(1), b"second") not in sent
    assert await rank.ended() == "failed: it was told to stop"
