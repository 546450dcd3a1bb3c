import threading

import pytest
import torch
from msgspec.structs import replace

from tf_actor.workers import meeting
from tf_actor.workers.link import LostPeer
from tf_actor.workers.selftest.scripts import load_message


def test_a_hang_between_gpus_names_the_usual_cures(monkeypatch, tiny_model):
    released = threading.Event()
    monkeypatch.setattr(meeting, "_wait_for_all", lambda *_: None)
    monkeypatch.setattr(meeting, "_connect", lambda *_: released.wait(60))
    with pytest.raises(LostPeer, match=r"no answer.*IOMMU.*NCCL_P2P_DISABLE=1"):
        meeting.join_peers(
            replace(load_message(tiny_model), ranks=2, connect_seconds=0.05), 0, None, torch.device("cuda", 0)
        )
    released.set()
