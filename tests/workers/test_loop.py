"""The worker's loop, on a device that takes its time."""

from types import SimpleNamespace

import pytest
import torch

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_worker import Slice
from tf_actor.workers import loop
from tf_actor.workers.kernels.host import Host
from tf_actor.workers.loop import obey
from tf_actor.workers.models.base import HostInputs
from tf_actor.workers.tiers.transfers import Transfers


class Idle(Exception):
    """The loop has blocked on a link with nothing to say."""


class SlowDevice:
    """Both the link and the runner. A task ends only after it has been asked about a few times."""

    def __init__(self, tasks):
        self.messages, self.log = [Slice(task, 0, 1, []) for task in range(tasks)], []

    model = SimpleNamespace(inputs=HostInputs())

    def has_message(self, wait_ms):
        return bool(self.messages)

    def receive(self):
        if not self.messages:
            raise Idle
        return self.messages.pop(0)

    def send(self, result):
        self.log.append(f"answered {result}")

    def launch(self, task, meanwhile):
        self.log.append(f"launched {task.id}")
        answers = iter([False] * 5 + [True])
        return SimpleNamespace(
            task=task, end=SimpleNamespace(is_reached=answers.__next__), result=lambda: task.id
        )


@pytest.mark.parametrize(("reporting", "answers"), [(True, ["answered 0", "answered 1"]), (False, [])])
def test_the_next_task_is_queued_while_one_runs_and_none_is_left_unanswered(reporting, answers):
    device = SlowDevice(tasks=2)
    with pytest.raises(Idle):
        obey(device, device, Transfers(Host(), [], {}), reporting=reporting)
    assert device.log == ["launched 0", "launched 1", *answers]


def test_running_out_of_memory_names_what_to_lower(monkeypatch):
    def start(*_):
        raise torch.OutOfMemoryError(
            "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1 GiB free. More."
        )

    monkeypatch.setattr(loop, "_start", start)
    with pytest.raises(OperatorError, match=r"lower --gpu-memory-utilization.*2\.00 GiB"):
        loop.serve(None, None, None)
