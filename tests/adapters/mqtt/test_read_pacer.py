"""The read pacer, on a simulated clock."""

import pytest

from armful.adapters.mqtt.read_pacer import ReadPacer


def simulate_reads(device_count, messages_per_second, max_in_flight):
    """Return the number of messages and of reads in 10 s."""
    pacer, now, message_count, read_count = ReadPacer(), 0.0, 0, 0
    while now < 10:
        arrived_count = min(int(now * messages_per_second) - message_count, max_in_flight)
        for index in range(message_count, message_count + arrived_count):
            pacer.record_message(f"d{index % device_count}")
        message_count += arrived_count
        read_count += arrived_count > 0
        now += 0.0001 + (pacer.compute_pause(now) if arrived_count else 0)
    return message_count, read_count


@pytest.mark.parametrize(("device_count", "expected"), [(5, 1), (100, 15)])
def test_only_a_fleets_messages_are_batched(device_count, expected):
    message_count, read_count = simulate_reads(device_count, 1000, 60_000)
    assert message_count / read_count == pytest.approx(expected, rel=0.15)


def test_a_small_in_flight_limit_does_not_cap_throughput():
    assert simulate_reads(100, 50_000, 20)[0] == pytest.approx(500_000, rel=0.01)
