from tf_actor.protocol.families.footprint import Footprint as Footprint
