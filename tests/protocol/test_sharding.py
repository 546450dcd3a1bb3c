import pytest

from tests.protocol.test_model import LEAST
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.registry import describe
from tf_actor.protocol.families.sharding import split_columns


@pytest.mark.parametrize(("queries", "keys"), [(9, 3), (64, 8), (7, 7), (6, 1)])
def test_every_query_head_has_one_rank_and_that_rank_has_its_key_head(queries, keys):
    spec = describe(LEAST | {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": 2})
    for ranks in range(1, queries + 1):
        shares = spec.split_heads(ranks)
        assert len(shares) == ranks
        assert [head for own, _ in shares for head in own] == list(range(queries))
        for own, own_keys in shares:
            local_group = len(own) // len(own_keys)
            assert [own_keys[at // local_group] for at in range(len(own))] == [
                h * keys // queries for h in own
            ]
    with pytest.raises(OperatorError, match="attention heads"):
        spec.split_heads(queries + 1)


@pytest.mark.parametrize("count", [9, 96, 300, 576, 49_153])
def test_every_column_has_one_rank_and_every_rank_has_some(count):
    for ranks in range(1, 10):
        shares = split_columns(count, ranks)
        assert [column for share in shares for column in share] == list(range(count))
        assert len(shares) == ranks and all(shares)
