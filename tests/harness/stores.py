"""A synthetic device with a known log, for checking what a store returns."""

import random

from msgspec import msgpack

from armful.engine.core.ledger import Ledger
from armful.engine.ports import Change, Entry, StoredSession, Summary


class ScriptedDevice:
    """Its snapshots and checkpoints start with the number of entries that they cover."""

    def __init__(self, key):
        self.key, self.entries = key, []
        self._rng = random.Random(str(key))

    def build_change(self, at=1.0, size=50, snapshot=False, checkpoint=False):
        checkpoint = checkpoint or not self.entries
        entries = [Entry(float(at), "checkpoint", self._encode_position())] if checkpoint else []
        entries.append(Entry(float(at), "loss", self._rng.randbytes(size)))
        self.entries += entries
        saved = (
            self._encode_position() + self._rng.randbytes(size // 10)
            if snapshot or checkpoint
            else None
        )
        self.stored = (
            StoredSession(saved, []) if saved else StoredSession(*self._extend_tail(entries))
        )
        self.summary = Summary(
            app=self.key[0],
            device=self.key[1],
            kind="hosting",
            policy="row",
            config_digest=7,
            ledger=Ledger(steps=len(self.entries), loss=0.1 * len(self.entries)),
            decision=b'{"id":%d}' % len(self.entries),
            last_seen=float(at),
        )
        return Change(self.summary, entries, saved)

    async def check(self, store):
        """Assert that the stored device is intact, and that its history has no gap."""
        assert await store.load(self.key) == self.stored
        assert msgpack.encode(await store.get_summary(self.key)) == msgpack.encode(self.summary)
        first, *rest = history = await read_device_history(store, self.key)
        assert first.kind == "checkpoint"
        after = self.entries[int.from_bytes(first.payload[:4]) :]
        assert after in (rest, history)
        return history

    def _encode_position(self):
        return len(self.entries).to_bytes(4)

    def _extend_tail(self, entries):
        return self.stored.snapshot, self.stored.tail + entries


async def read_device_history(store, key):
    return [entry async for entry in store.iter_history(key)]
