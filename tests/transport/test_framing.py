import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from payload_processor.transport.framing import Deframer, frame
from payload_processor.transport.interface import GrpcError, Status


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=40)), st.lists(st.tuples(st.integers(0, 60), st.booleans())))
def test_messages_survive_any_split_whenever_they_are_taken(messages, steps):
    deframer, rest, taken = Deframer(40), b"".join(map(frame, messages)), []
    for size, take in [*steps, (len(rest), True)]:
        deframer.feed(rest[:size])
        rest = rest[size:]
        if take:
            taken.extend(iter(deframer.take, None))
            assert deframer.missing > 0
    assert taken == messages
    assert all(type(message) is bytes for message in taken)
    assert deframer.held == 0


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=40)), st.lists(st.tuples(st.integers(0, 60), st.booleans())))
def test_reserving_a_buffer_changes_no_message(messages, steps):
    deframer, data, taken, fed = Deframer(40), b"".join(map(frame, messages)), [], 0
    for size, reserve in [*steps, (len(data), False)]:
        deframer.feed(data[fed : (fed := min(fed + size, len(data)))])
        taken.extend(iter(deframer.take, None))
        if reserve and deframer.announced:
            deframer.reserve()
        assert deframer.held == fed - sum(len(frame(message)) for message in taken)
        assert deframer.missing > 0
    assert taken == messages


def test_a_long_message_is_refused_by_its_prefix_alone():
    deframer = Deframer(10)
    deframer.feed(b"\0\xff\xff\xff\xff")
    with pytest.raises(GrpcError, match=r"4294967295 vs\. 10") as refusal:
        deframer.take()
    assert refusal.value.status is Status.RESOURCE_EXHAUSTED
