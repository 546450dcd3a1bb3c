"""The buffers that all of Gemma 4's layers use in turn."""

from tf_actor.protocol.families.gemma4.shape import Gemma4Spec
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.layers import HeadSpace, Workspace
from tf_actor.workers.models.sums import Sums


class GemmaSpace(Workspace):
    """Its own heads are the windowed layers'."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        spec = builder.load.spec
        assert isinstance(spec, Gemma4Spec)
        self.spec, self._global = spec, HeadSpace(builder, spec.with_global_heads)
        self._sums = {spec.intermediate_size: self.mlp_sums}
        if (wide := spec.mlp_width(spec.layers - 1)) not in self._sums:
            self._sums[wide] = Sums(builder, builder.shared(builder.buffer(wide)))
        self.both_mlps = builder.buffer(spec.hidden_size) if spec.experts else None
        """The sum of what the dense MLP and the experts give."""

    def heads_of(self, layer: int) -> HeadSpace:
        return self._global if self.spec.is_global(layer) else self

    def mlp_sums_of(self, layer: int) -> Sums:
        return self._sums[self.spec.mlp_width(layer)]
