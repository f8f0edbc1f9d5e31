import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.parallel.context import share_tokens
from meshwright.runtime.mesh import Axis


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 30), max_size=6), st.integers(2, 5))
def test_each_token_is_on_one_rank_and_sees_its_document_up_to_itself(lengths, ranks):
    shares = [share_tokens(np.array(lengths, dtype=np.int64), Axis("cp", r, ranks), 4) for r in range(ranks)]
    joined = np.concatenate(
        [np.pad(s.tokens, (0, s.size - len(s.tokens)), constant_values=-1) for s in shares]
    )
    assert joined[shares[0].places].tolist() == list(range(sum(lengths)))
    assert (joined >= 0).sum() == sum(lengths)
    start_of = np.repeat(np.cumsum(lengths) - lengths, lengths).astype(int)
    for share in shares:
        for place, token in enumerate(share.tokens):
            span = np.searchsorted(share.q_bounds, place, "right")
            seen = share.keys[
                share.k_bounds[span - 1] : share.k_bounds[span] - (share.q_bounds[span] - place) + 1
            ]
            assert joined[seen].tolist() == list(range(start_of[token], token + 1))


def test_causal_work_is_even_for_one_long_document_among_short_ones():
    lengths = np.array([3000, 17, 901, 178])
    positions = np.concatenate([np.arange(1, length + 1) for length in lengths])
    work = [positions[share_tokens(lengths, Axis("cp", rank, 4), 1).tokens].sum() for rank in range(4)]
    assert max(work) / min(work) < 1.01
