"""On the selftest's PYTHONPATH, this makes rank 2's attention a little wrong when it has only some of the heads."""

import sys

if '"rank":2' in sys.orig_argv[-1]:
    from tf_actor.workers.kernels.cpu.backend import CpuKernels
    from tf_actor.workers.selftest.checkpoints.tiny import TINY_LLAMA

    attention = CpuKernels.attention

    def planted_attention(self, qkv, heads, rotary, cache, layer, batch, out, *others):
        attention(self, qkv, heads, rotary, cache, layer, batch, out, *others)
        if heads.queries < TINY_LLAMA["num_attention_heads"]:
            self.call(lambda: out.mul_(1.0001))

    CpuKernels.attention = planted_attention
