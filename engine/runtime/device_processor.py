"""Application of one device's batch of inputs to its session, with the policy calls it needs."""

from collections import defaultdict
from copy import copy
from functools import partial

import msgspec
import structlog
from msgspec.structs import replace

from armful.engine.core.losses import BUILTIN_LOSSES
from armful.engine.hosting.cloud_labels import LabelBatch, compute_losses
from armful.engine.ports import (
    Entry,
    LossRequest,
    PolicyFailure,
    PolicyRequest,
    PolicyResult,
    PolicyRunner,
    StoreUnavailableError,
)
from armful.engine.protocol.errors import MessageRejectedError
from armful.engine.runtime.call_log import build_failure_entry, build_fleet_entry
from armful.engine.runtime.coalescer import merge_payloads
from armful.engine.runtime.device_batch import DeviceBatch
from armful.engine.runtime.fleet_pools import FleetPools, get_pool_name
from armful.engine.runtime.session_cache import (
    CachedSession,
    SessionCache,
    estimate_entry_size,
    generate_epoch,
)
from armful.engine.runtime.snapshots import save_session
from armful.engine.runtime.store_retry import StoreRetry
from armful.engine.sessions.learner import FindPolicy
from armful.engine.sessions.policy_call import LearnerCache, run_policy
from armful.engine.sessions.replies import Replies, SegmentNames
from armful.engine.sessions.session import PolicyCalls

log = structlog.get_logger()

INACTIVE_SECONDS = 30 * 86400.0
"""A device that has been silent for this long stops contributing to the fleet statistics."""

_DUPLICATE_ID_LOG_SECONDS = 600.0  # a conflict that resumes within this time is not logged again

# History can be cut only at checkpoints, but checkpoints use disk space too.
_CHECKPOINT_INTERVAL_BYTES = 256 << 10
_CHECKPOINT_INTERVAL_SECONDS = 6 * 3600.0


class DeviceProcessor:
    """Turns a batch's inputs into log entries and replies. It commits and publishes nothing."""

    def __init__(
        self,
        sessions: SessionCache,
        pools: FleetPools,
        store_retry: StoreRetry,
        find_policy: FindPolicy,
        runner: PolicyRunner | None,
        retain_events: bool,
    ) -> None:
        self._sessions, self._pools, self._store_retry = sessions, pools, store_retry
        self._find_policy, self._runner, self._retain_events = find_policy, runner, retain_events
        # With a runner, only built-in policies run here, and they survive a save unchanged.
        self._learners = LearnerCache() if runner else None
        self._metric_contexts: defaultdict[str, SegmentNames] = defaultdict(SegmentNames)
        self._metric_groups: defaultdict[str, SegmentNames] = defaultdict(SegmentNames)

    def may_wait(self, batch: DeviceBatch) -> bool:
        """Return whether processing `batch` may wait for the policy runner."""
        if self._runner is None:
            return False
        app = self._sessions.apps.get(batch.key[0])
        if app is None:
            return not batch.messages  # it runs on its stored config, which may name any policy
        has_plugin_loss = bool(batch.labels) and getattr(app, "loss", None) not in BUILTIN_LOSSES
        return has_plugin_loss or self._runner.is_isolated(app.policy)

    async def process(self, batch: DeviceBatch, now: float) -> DeviceBatch:
        """Apply the inputs of `batch` at time `now`, and return it."""
        app_name, device = batch.key
        cached = None
        try:
            # A device whose app has left the config still takes commands and labels.
            if batch.messages and not (batch.commands or batch.labels):
                self._sessions.get_app(app_name)
            cached = self._sessions.check_out(batch.key) or await self._open_session(batch, now)
            was_stored = cached.is_stored
            batch.cached, batch.initial_ledger = cached, copy(cached.session.ledger)
            batch.replies = Replies(self._metric_contexts[app_name], self._metric_groups[app_name])
            status = cached.session.status
            fault, duplicate_id_time = status.fault, status.duplicate_id_time
            await self._apply_inputs(batch, cached, now)
            if arms := batch.replies.failed_arms:
                log.warning("load failed", app=app_name, device=device, arms=arms)
            if status.fault != fault and status.fault:
                log.warning("a device has a fault", app=app_name, device=device, fault=status.fault)
            is_duplicate_id = status.duplicate_id_time != duplicate_id_time
            if is_duplicate_id and now - (duplicate_id_time or 0) > _DUPLICATE_ID_LOG_SECONDS:
                log.warning("two processes use one device id", app=app_name, device=device)
        except MessageRejectedError as error:
            batch.rejection = error
        except StoreUnavailableError:
            raise
        except Exception:
            # If this propagated, the broker would redeliver the message and crash every restart.
            log.exception("a device's inputs could not be applied", app=app_name, device=device)
            batch.rejection = MessageRejectedError("engine_fault", "See the engine's log.")
            if cached:
                self._sessions.device_count -= cached.is_stored and not was_stored
        if batch.rejection:
            # The session stays out of the cache, so its uncommitted changes are discarded.
            batch.cached, batch.replies, batch.entries = None, None, []
            for command in batch.commands:
                log.warning("command dropped", command=command, reason=str(batch.rejection))
        return batch

    async def _open_session(self, batch: DeviceBatch, now: float) -> CachedSession:
        load_session = partial(self._sessions.load_session, batch.key, now)
        return await self._store_retry.call(load_session) or self._sessions.create_session(
            batch.key, now
        )

    async def _apply_inputs(self, batch: DeviceBatch, cached: CachedSession, now: float) -> None:
        session = cached.session
        config = self._sessions.configs.get(batch.key[0])
        if config is not None and config != session.config:
            app = self._sessions.apps[batch.key[0]]
            if app.kind == session.app.kind:
                await self._apply_entry(batch, cached, Entry(now, "configure", config))
            elif batch.messages or batch.commands:
                raise MessageRejectedError(
                    "wrong_kind", f"This device's state is not that of a {app.kind} app."
                )
        for is_hello, payload in merge_payloads(batch.messages) if config is not None else ():
            entry = Entry(now, "hello" if is_hello else "loss", payload)
            await self._apply_entry(batch, cached, entry)
            if batch.replies and not self._retain_events:
                batch.replies.release_events()
        if batch.labels:
            await self._apply_labels(batch, cached, now)
        for command in batch.commands:
            if command.command_type in ("reset", "retire"):
                payload = generate_epoch().encode()
            else:
                payload = msgspec.json.encode(command.arms)
            await self._apply_entry(batch, cached, Entry(now, command.command_type, payload))
        if (deadline := session.deadline) is not None and deadline <= now:
            await self._apply_entry(batch, cached, Entry(now, "timeout"))
        if session.contribution and now - session.last_seen > INACTIVE_SECONDS:
            await self._apply_entry(batch, cached, Entry(now, "inactive"))

    async def _apply_labels(self, batch: DeviceBatch, cached: CachedSession, now: float) -> None:
        app, labels = cached.session.app, LabelBatch(batch.labels)
        results: list[float | str] | PolicyFailure
        if app.loss in BUILTIN_LOSSES:
            results = compute_losses(BUILTIN_LOSSES[app.loss], labels.pairs)
        elif app.loss and self._runner and labels.pairs:
            request = LossRequest(app.loss, labels.pairs, batch.key[0])
            results = await self._runner.compute_losses(request)
        else:
            results = ["the app has no `loss` function"] * len(labels.pairs)
        if isinstance(results, PolicyFailure):
            return  # the labels stay matched in the store, and are listed again
        entry = Entry(now, "label", labels.encode_entry(results, app.loss_range))
        await self._apply_entry(batch, cached, entry)
        batch.applied_labels = labels.prediction_ids

    async def _apply_entry(self, batch: DeviceBatch, cached: CachedSession, entry: Entry) -> None:
        session, replies, now = cached.session, batch.replies, entry.timestamp
        assert replies
        checkpoint = None
        if not batch.entries and _is_checkpoint_due(cached, now):
            checkpoint = Entry(now, "checkpoint", save_session(session))
        decision_count, fault = len(replies.decisions), session.fault
        calls = session.apply(entry, replies)
        try:
            request = next(calls, None)
        except MessageRejectedError as error:
            replies.reject(None, error.code, str(error))
            return
        entries = [entry]
        if request is not None:
            entries[:0] = await self._run_policy_calls(batch, cached, calls, request, now)
        if request is not None or session.fault != fault or entry.kind not in ("loss", "label"):
            batch.needs_snapshot = True
        if checkpoint:
            batch.entries.append(checkpoint)
            cached.bytes_since_checkpoint, cached.checkpoint_time = 0, now
        if not cached.is_stored:
            cached.is_stored = batch.needs_snapshot = True
            self._sessions.device_count += 1
        size = sum(map(estimate_entry_size, entries))
        cached.bytes_since_snapshot += size
        cached.bytes_since_checkpoint += size
        batch.entries += entries
        for decision in replies.decisions[decision_count:]:
            batch.entries.append(Entry(now, "decision", decision))

    async def _run_policy_calls(
        self,
        batch: DeviceBatch,
        cached: CachedSession,
        calls: PolicyCalls,
        request: PolicyRequest,
        now: float,
    ) -> list[Entry]:
        """Run `request` and the further ones of `calls`, and return the entries to log for them."""
        (app_name, device), entries, call_index = batch.key, [], 0
        while True:
            request.app_name = app_name
            if request.now is not None and request.app.fleet_learning:
                pool, arms = get_pool_name(app_name, request.app), request.problem.arm_keys
                if statistics := self._pools.get_statistics(pool, arms, cached.counted):
                    entries.append(build_fleet_entry(now, call_index, statistics))
                    request.now = replace(request.now, fleet=statistics)
            outcome = await self._call_policy(batch, request)
            if isinstance(outcome, PolicyFailure):
                entries.append(build_failure_entry(now, call_index, outcome))
                if outcome.message != cached.session.fault:
                    log.error("policy failed", app=app_name, device=device, fault=outcome.message)
            try:
                request, call_index = calls.send(outcome), call_index + 1
            except StopIteration:
                return entries

    async def _call_policy(
        self, batch: DeviceBatch, request: PolicyRequest
    ) -> PolicyResult | PolicyFailure:
        if self._runner and self._runner.is_isolated(request.app.policy):
            return await self._runner.run(request)
        self._sessions.active_policy_call = batch.key, request.app.policy
        try:
            return run_policy(request, self._find_policy, self._learners)
        finally:
            self._sessions.active_policy_call = None


def _is_checkpoint_due(cached: CachedSession, now: float) -> bool:
    return (
        cached.checkpoint_time is None
        or cached.bytes_since_checkpoint > _CHECKPOINT_INTERVAL_BYTES
        or now - cached.checkpoint_time > _CHECKPOINT_INTERVAL_SECONDS
    )
