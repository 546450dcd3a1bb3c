from tf_actor.protocol.families.registry import MODELOPT_CONFIG as MODELOPT_CONFIG
