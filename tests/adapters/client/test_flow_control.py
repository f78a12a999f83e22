from armful.adapters.client.flow_control import MAX_MESSAGE_BYTES, FlowController


def send_messages(flow, message_count, packet_limit=MAX_MESSAGE_BYTES, latency=0.01):
    """Send full messages through a broker with `packet_limit`. Return the number lost."""
    loss_count = 0
    for _ in range(message_count):
        size = flow.message_bytes
        if size > packet_limit:
            flow.record_loss(size)
            loss_count += 1
        else:
            flow.record_delivery(size, size, latency)
    return loss_count


def test_a_short_outage_does_not_limit_the_message_size():
    flow = FlowController()
    send_messages(flow, 20)
    send_messages(flow, 3, packet_limit=0)
    assert flow.compute_timeout(0) == 5
    send_messages(flow, 10)
    assert flow.message_bytes == MAX_MESSAGE_BYTES and flow.compute_timeout(0) == 1.5


def test_the_message_size_recovers_after_a_long_outage():
    flow = FlowController()
    send_messages(flow, 20)
    send_messages(flow, 50, packet_limit=0)
    send_messages(flow, 25)
    assert flow.message_bytes == MAX_MESSAGE_BYTES


def test_a_packet_limit_is_probed_rarely_even_if_it_appears_later():
    for warm_up_count in (0, 20):
        flow = FlowController()
        send_messages(flow, warm_up_count)
        assert send_messages(flow, 5000, packet_limit=16_000) <= 10
        assert flow.message_bytes > 4000


def test_the_window_shrinks_when_messages_queue():
    flow = FlowController()
    send_messages(flow, 20)
    send_messages(flow, 100, latency=4.0)
    assert flow.window_bytes == 8192
