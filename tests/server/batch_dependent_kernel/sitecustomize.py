"""On a command's PYTHONPATH, this makes the last bits of the CPU's norms depend on how many rows run together.

PLANTED_RANK confines it to one of several ranks.
"""

import os
import sys
from importlib.machinery import PathFinder


def is_planted():
    from torch import distributed

    return "PLANTED_RANK" not in os.environ or distributed.get_rank() == int(os.environ["PLANTED_RANK"])


def plant(backend):
    rms_norm = backend.CpuKernels.rms_norm

    def planted_norm(self, x, gain, eps, *rest, **keywords):
        rms_norm(self, x, gain, eps + 1e-7 * (len(x) % 7) * is_planted(), *rest, **keywords)

    backend.CpuKernels.rms_norm = planted_norm


class Planter:
    """Waits for the back end's import, since most of the processes must not load torch."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "tf_actor.workers.kernels.cpu.backend":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), plant(module))
        return spec


sys.meta_path.insert(0, Planter)
