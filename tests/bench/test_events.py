import pytest

from paradraft.bench.events import read_events

BODY = ': ping\n\ndata: {"text": "a\u2028b"}\n\ndata:{"n": 1}\r\n\r\ndata: [DONE]\r\n\r\n'.encode()


@pytest.mark.parametrize("size", [1, 7, len(BODY)])
def test_events_are_whole_however_they_arrive(size):
    pieces = (BODY[start : start + size] for start in range(0, len(BODY), size))
    assert list(read_events(pieces)) == [{"text": "a\u2028b"}, {"n": 1}]


def test_an_event_does_not_wait_for_the_next():
    pieces = iter([b"data: {}\n\n", b"later"])
    assert next(read_events(pieces)) == {}
    assert next(pieces) == b"later"
