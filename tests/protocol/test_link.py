import subprocess
import sys

from tests.support.server import short_folder

# A spoke dies with messages queued for it, a random moment before the hub closes.
RACE = """
import asyncio, random, sys, time, zmq
from tf_actor.protocol.system.link import Hub

async def race(endpoint, delay):
    hub, spoke = Hub(endpoint, int), zmq.Context.instance().socket(zmq.DEALER)
    spoke.rcvhwm, spoke.linger = 1, 0
    spoke.connect(endpoint)
    spoke.send(bytes([1]))
    address, _ = await hub.receive()
    for _ in range(12):
        await hub.send(bytes(130_000), address)
    await asyncio.sleep(0.001)
    spoke.close()
    until = time.perf_counter() + delay
    while time.perf_counter() < until:
        pass
    hub.close()

random.seed(0)
for _ in range(400):
    asyncio.run(race(sys.argv[1], random.random() * 0.0003))
"""


def test_a_hub_closes_though_its_spoke_has_just_died():
    with short_folder() as folder:
        assert subprocess.run([sys.executable, "-c", RACE, f"ipc://{folder}/hub"], timeout=60).returncode == 0
