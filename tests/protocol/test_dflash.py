"""The configs of drafters that guess in blocks."""

import pytest

from tf_actor.protocol.families.dflash import describe_block_drafter
from tf_actor.protocol.families.drafting import Block
from tf_actor.workers.selftest.checkpoints.drafters import DFLASH, DSPARK


def with_own(**keys):
    return DFLASH | {"dflash_config": DFLASH["dflash_config"] | keys}


def test_each_form_counts_layers_and_guesses_in_its_own_way():
    authors, saved = (describe_block_drafter(config).drafting for config in (DFLASH, DSPARK))
    assert authors.taps == saved.taps == (0, 2)
    assert (authors.block, saved.block) == (Block(6, 299, first_guess=1), Block(5, 299, 0, markov_rank=32))


@pytest.mark.parametrize(
    ("config", "layers"),
    [(DFLASH, (0,)), (with_own(causal=True), (0, 1)), (DFLASH | {"is_causal": False}, ())],
)
def test_only_windowed_layers_are_causal_unless_the_config_says(config, layers):
    assert describe_block_drafter(config).causal_layers == layers


def test_rotary_keys_that_came_from_the_target_are_left_out():
    rope = DFLASH["rope_parameters"] | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    assert describe_block_drafter(DFLASH | {"rope_parameters": rope}) == describe_block_drafter(DFLASH)


@pytest.mark.parametrize(
    ("key", "value"),
    [("use_swa", True), ("conv_kernel_size", 4), ("markov_head_type", "gated"), ("block_size", 64)],
)
def test_what_would_only_guess_badly_is_refused_by_name(key, value):
    with pytest.raises(ValueError, match=key):
        describe_block_drafter(with_own(**{key: value}))
