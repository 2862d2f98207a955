from paradraft.speculation.sources.lookup import TextIndex


def test_the_longest_match_wins_over_the_latest():
    assert TextIndex().draft([1, 2, 3, 7, 8, 9, 3, 5, 5, 1, 2, 3], 3).tokens == [7, 8, 9]


def test_the_latest_wins_among_equals():
    assert TextIndex().draft([3, 7, 1, 3, 8, 2, 3], 1).tokens == [8]


def test_a_copy_that_reaches_the_end_repeats():
    assert TextIndex().draft([9, 1, 2, 1, 2], 5).tokens == [1, 2, 1, 2, 1]


def test_the_index_follows_a_growing_text():
    lookup = TextIndex()
    assert not lookup.draft([1, 2, 3], 2).tokens
    assert lookup.draft([1, 2, 3, 4, 3], 2).tokens == [4, 3]
