"""Accounting for the cloud labels of a device that hosts models."""

from itertools import groupby

from armful.engine.hosting.accounting import HostingAccounting
from armful.engine.hosting.cloud_labels import LabelledStep, decode_labelled_steps
from armful.engine.ports import Entry
from armful.engine.protocol.errors import MessageRejectedError
from armful.engine.protocol.messages import MAX_OFFSET
from armful.engine.sessions.replies import Replies

CLOUD_LABEL_OBSERVATION_SECONDS = 10.0
"""The longest that cloud labels of ended leases wait for a decision before they are observed."""


class LabelAccounting(HostingAccounting, kw_only=True):
    """The part of a hosting session that records cloud labels as the device's own steps."""

    rejected_label_count: int = 0
    label_error: str = ""

    def apply_labels(self, entry: Entry, replies: Replies) -> None:
        for _, run in groupby(decode_labelled_steps(entry.payload), LabelledStep.get_run_key):
            self._apply_label_run([*run], entry.timestamp, replies)
        if self.late_label_count and self.observation_deadline is None:
            self.observation_deadline = entry.timestamp + CLOUD_LABEL_OBSERVATION_SECONDS

    def _apply_label_run(self, items: list[LabelledStep], now: float, replies: Replies) -> None:
        try:
            self._record_cloud_labels(items, replies)
        except MessageRejectedError as error:
            if len(items) > 1:  # retry them singly, so that only the invalid ones are rejected
                for item in items:
                    self._apply_label_run([item], now, replies)
            else:
                self.rejected_label_count += 1
                self.label_error = items[0].problem or str(error)
        else:
            delays = [now - item.step.time for item in items]
            replies.metrics.record_label_delays(items[0].step.time, delays)
            for item in items:
                self.label_error = item.problem or self.label_error

    def _record_cloud_labels(self, items: list[LabelledStep], replies: Replies) -> None:
        events, step = [item.build_event() for item in items], items[0].step
        losses = self._scale_losses([item.losses for item in items])
        lease = self.find_lease(step.epoch, step.decision)
        if lease and lease.pick_count > MAX_OFFSET and step.lease_start is not None:
            lease.start, lease.stratum = step.lease_start, step.stratum  # the lease was evicted
        self._record_steps(events, losses, lease, step.time, replies, is_cloud_label=True)
        replies.applied_events += events
