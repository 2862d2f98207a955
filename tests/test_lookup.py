from paradraft.sampling import Sampling
from paradraft.speculation.lookup import Lookup
from paradraft.speculation.speculator import Speculator, Target


def test_the_longest_match_wins_over_the_latest():
    assert Lookup().draft([1, 2, 3, 7, 8, 9, 3, 5, 5, 1, 2, 3], 3).tokens == [7, 8, 9]


def test_the_latest_wins_among_equals():
    assert Lookup().draft([3, 7, 1, 3, 8, 2, 3], 1).tokens == [8]


def test_a_copy_that_reaches_the_end_repeats():
    assert Lookup().draft([9, 1, 2, 1, 2], 5).tokens == [1, 2, 1, 2, 1]


def test_the_index_follows_a_growing_text():
    lookup = Lookup()
    assert not lookup.draft([1, 2, 3], 2).tokens
    assert lookup.draft([1, 2, 3, 4, 3], 2).tokens == [4, 3]


def test_a_weak_match_is_cut_short_unless_the_length_is_fixed():
    def length(tokens, room=10, **options):
        target = Target(0, tokens, Sampling(), room, read_states=None)
        return len(Speculator(None, use_lookup=True, **options).propose([target], 100)[0].tokens)

    weak, strong = [*range(20), 3], [*range(20), *range(12)]
    assert length(weak) < length(strong)
    assert length(weak, fixed_length=7) == 7
    assert length(strong, fixed_length=7, room=2) == 2
