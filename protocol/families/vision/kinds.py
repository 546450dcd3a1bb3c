"""Every kind of image encoder. Each has a class in `workers/models/tiles.py`, and one in `actors/preparer`."""

from tf_actor.protocol.families.vision.tiled import TiledVision

Vision = TiledVision
