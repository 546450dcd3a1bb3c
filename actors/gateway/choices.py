"""The generations of a request that has several prompts, or wants several replies to each."""

from msgspec.structs import replace

from tf_actor.protocol.messages.from_preparer import Prepared
from tf_actor.protocol.messages.generation import fold_seed


def each_choice(prepared: Prepared) -> list[Prepared]:
    """In the order of their indices: all of the first prompt, then all of the next.

    Choice `i` of a prompt is what that prompt alone would get with the seed `seed + i`. Without a seed from
    the client no two choices share one, so that a prompt that is repeated gets different replies.
    """
    choices: list[Prepared] = []
    for prompt in prepared, *prepared.further:
        for repeat in range(prepared.options.choices):
            index, generation = len(choices), prompt.generation
            seed = prepared.generation.sampling.seed + (repeat if prepared.options.is_seeded else index)
            id = f"{generation.id}-{index}" if index else generation.id
            sampling = replace(generation.sampling, seed=fold_seed(seed))
            choices.append(Prepared(replace(generation, id=id, sampling=sampling), prompt.options))
    return choices
