"""When a way of drafting that has lost time is tried again."""

from paradraft.speculation.control.account import FIRST_PAUSE, LONGEST_PAUSE, Account


def test_pauses_grow_with_each_debt_up_to_a_limit():
    account, pauses = Account(max_savings=1, stake=1, forgives=True), []
    account.allowance = 0
    for _ in range(10):
        account.end_step(-5)
        pauses.append(0)
        while not account.is_open:
            account.end_step(0)
            pauses[-1] += 1
    assert pauses == sorted(pauses)
    assert (pauses[0], pauses[-1]) == (FIRST_PAUSE, LONGEST_PAUSE)
