"""Takes the place of the driver's library under the real pynvml, which still turns its statuses into errors."""

import pynvml


class MockNvml:
    """A GPU is (uuid, name, memory), and its memory is (total, free) in MiB or the status of asking for it."""

    def __init__(self, gpus, status):
        self.gpus, self.status, self.sessions = gpus, status, 0

    def nvmlInitWithFlags(self, flags):
        self.sessions += self.status == pynvml.NVML_SUCCESS
        return self.status

    def nvmlShutdown(self):
        self.sessions -= 1
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        return _answer(count._obj, value=len(self.gpus))

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle._obj.gpu = self.gpus[index.value]
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetUUID(self, handle, text, size):
        return _answer(text, value=handle.gpu[0].encode())

    def nvmlDeviceGetName(self, handle, text, size):
        return _answer(text, value=handle.gpu[1].encode())

    def nvmlDeviceGetMemoryInfo(self, handle, answer):
        memory = handle.gpu[2]
        if isinstance(memory, int):
            return memory
        return _answer(answer._obj, total=memory[0] << 20, free=memory[1] << 20)


def _answer(place, **fields):
    for name, value in fields.items():
        setattr(place, name, value)
    return pynvml.NVML_SUCCESS
