"""Every kind of image encoder. `workers/models/tiles.py` and `actors/preparer/image_prompts.py` list them too."""

from tf_actor.protocol.families.vision.native import NativeVision
from tf_actor.protocol.families.vision.tiled import TiledVision

Vision = TiledVision | NativeVision
