from tf_actor.recipes.setup.weights import *  # noqa: F403
