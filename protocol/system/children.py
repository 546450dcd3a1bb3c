from tf_actor.protocol.system.process import describe_exit as describe_exit
