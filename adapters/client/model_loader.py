"""Brings the loaded models in line with each decision, in the background.

`_reconcile` runs after every change and starts whatever can start; it never waits. Invariants:

- A model is downloaded before anything is unloaded for it.
- `unload` is not called while a pick that uses the model is outstanding.
- A model counts toward `memory_mb` from the start of `load` until `unload` returns, unless one
  of those callbacks times out.
- It counts toward the capacity too, but a pick or an abandoned load holds a slot only briefly.
"""

import asyncio
import logging
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any, Protocol

from armful.adapters.client.callbacks import CallbackRunner, run_in_thread
from armful.adapters.client.faults import FaultTracker
from armful.adapters.client.load_retries import RetrySchedule, is_transient
from armful.adapters.client.local_model import ModelFile
from armful.adapters.client.model_cache import ModelCache, has_verifiable_source, is_fetchable
from armful.adapters.client.residency import (
    Resident,
    State,
    Target,
    UsageToken,
    fits_memory,
    fits_slots,
    plan_evictions,
)
from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.messages import Model

logger = logging.getLogger("armful.client")

_SLOT_HOLD_SECONDS = 5.0
_SLOT_HOLD_SECONDS_WHILE_WAITING = 2.0
_CLOSE_TIMEOUT_SECONDS = 10.0
_FAULT_SECONDS = 300.0
_ALWAYS_HOLD_SLOT = (State.LOADED, State.UNLOADING)
_BEFORE_LOAD = (State.FETCHING, State.FETCHED)


class LoaderListener(Protocol):
    def handle_models_changed(self, newly_loaded: Model | None = None) -> None:
        """The result of `get_loaded` has changed."""

    def handle_load_failed(self, model: Model) -> None:
        """The engine should decide without `model`."""

    def handle_loader_stalled(self) -> None:
        """`is_blocked_by_pick` has become true."""


@dataclass
class LoaderOptions:
    load: Callable[[Any], Any]
    unload: Callable[[Any, Any], Any] | None
    spare_slot: bool
    memory_mb: float | None
    timeout: float
    """Seconds for one call of `load` or `unload`, not counting a download for `arm.path`."""


class ModelLoader:
    """Call it on the device's event loop only."""

    def __init__(
        self,
        options: LoaderOptions,
        cache: ModelCache,
        runner: CallbackRunner,
        faults: FaultTracker,
        listener: LoaderListener,
    ) -> None:
        self._options, self._cache, self._runner = options, cache, runner
        self._faults, self._listener = faults, listener
        self.target = Target()
        self.retries = RetrySchedule()
        self.is_blocked_by_pick = False
        self.rollback: Resident | None = None
        """The last model that served, to load again if its replacement fails."""
        self._residents: list[Resident] = []
        self._tasks: dict[Resident, asyncio.Task[None]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reads_path = self._is_caller_waiting = False

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._reconcile()

    def stop(self) -> None:
        """Start no further work."""
        self._loop = None
        if self._timer:
            self._timer.cancel()
        for resident in self._residents:
            resident.file.cancelled.set()

    def set_target(self, target: Target) -> None:
        self.target, self._is_caller_waiting = target, False
        self.retries.retain_models(target.models)
        for resident in self._residents:
            self._update_resident(resident)
        if self._loop:
            self._loop.call_soon(self._reconcile)

    def note_waiting_caller(self) -> None:
        """A caller is blocked in `ready` or `fresh`, so it may be the holder of a draining pick."""
        if not self._is_caller_waiting and self._loop:
            self._is_caller_waiting = True
            self._loop.call_soon(self._reconcile)

    def get_loaded(self) -> list[Resident]:
        return self._get_residents(State.LOADED)

    async def unload_all(self) -> None:
        """Unload every model after `stop`. Outstanding picks and callbacks get a short time."""
        for resident in self.get_loaded():
            self._start_draining(resident)
        draining = self._get_residents(State.DRAINING)
        deadline = monotonic() + _SLOT_HOLD_SECONDS_WHILE_WAITING
        while self._options.unload and monotonic() < deadline:
            if not any(resident.get_weak_token() for resident in draining):
                break
            await asyncio.sleep(0.01)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                for resident in draining:
                    await self._unload_model(resident)
                if self._tasks and self._options.unload:  # a load that ends now unloads its result
                    await asyncio.wait(self._tasks.values(), timeout=1)
        for task in self._tasks.values():
            task.cancel()

    def _reconcile(self) -> None:
        if not self._loop:
            return
        self._advance_unwanted()
        missing = [model for model in self.target.models if not self._is_loaded(model)]
        candidates = [self._prepare(model) for model in missing if self._should_try(model)]
        can_serve = any(resident.serve_rank < inf for resident in self.get_loaded())
        if not missing:
            self.rollback = None
        elif self.rollback and not (candidates or can_serve):
            candidates = [self._prepare(self.rollback.model)]
        self._cache.protect_models([*self.target.models, *(r.model for r in self._residents)])
        surplus = [each for each in self.get_loaded() if each.unwanted_since < inf]
        was_blocked, self.is_blocked_by_pick = self.is_blocked_by_pick, False
        if not missing:
            for resident in surplus:
                self._start_draining(resident)
        elif not any(each.state is State.LOADING for each in candidates):
            self._swap_in([each for each in candidates if each.state is State.FETCHED], surplus)
        self._advance_unwanted()
        if self.is_blocked_by_pick and not was_blocked:
            self._faults.set_fault(
                "pick",
                "A model cannot load within memory_mb, because an outstanding pick still uses the "
                "model that it replaces. Report or record each pick, or call pick.release().",
            )
            self._listener.handle_loader_stalled()
        elif not self.is_blocked_by_pick:
            self._faults.clear_fault("pick")
        self._set_timer()

    def _advance_unwanted(self) -> None:
        for resident in list(self._residents):
            is_wanted = resident.unwanted_since == inf
            if resident.state is State.DRAINING:
                if is_wanted:
                    self._mark_loaded(resident, is_new=False)
                elif not resident.get_weak_token() or self._can_forget(resident):
                    resident.state = State.UNLOADING
                    self._start_task(resident, self._unload_model(resident))
            elif resident.state in _BEFORE_LOAD and not is_wanted:
                resident.file.cancelled.set()
                self._residents.remove(resident)
            elif resident.file.is_fetching and not is_wanted:
                resident.file.cancelled.set()

    def _can_forget(self, resident: Resident) -> bool:
        """With no `unload` callback, Python frees the model when the last pick lets go of it."""
        if self._options.unload:
            return False
        is_held_by_waiter = self._is_caller_waiting and self._is_overdue(resident)
        return self._options.memory_mb is None or is_held_by_waiter

    def _is_overdue(self, resident: Resident) -> bool:
        return monotonic() >= self._get_hold_deadline(resident)

    def _get_hold_deadline(self, resident: Resident) -> float:
        is_short = self._is_caller_waiting and resident.state is State.DRAINING
        hold_seconds = _SLOT_HOLD_SECONDS_WHILE_WAITING if is_short else _SLOT_HOLD_SECONDS
        return resident.unwanted_since + hold_seconds

    def _should_try(self, model: Model) -> bool:
        return self._find_resident(model) is not None or self.retries.is_due(model)

    def _prepare(self, model: Model) -> Resident:
        """Return the resident for `model`, creating it and fetching its file if it is new."""
        if resident := self._find_resident(model):
            return resident
        file = ModelFile(model, self._cache)
        resident = Resident(model, file, file.create_arm(), State.FETCHED, self.target.is_preloaded)
        self._residents.append(resident)
        if self.rollback and self.rollback.model == model:
            resident.size_mb, resident.serve_rank = self.rollback.size_mb, self.rollback.serve_rank
        self._update_resident(resident, is_new=True)
        # Whether `load` reads `arm.path` is known only from earlier calls.
        if self._reads_path and is_fetchable(model):
            self._start_task(resident, self._fetch_file(resident, file.fetch))
        elif has_verifiable_source(model):
            verify = lambda: self._cache.verify_source(model)  # noqa: E731
            self._start_task(resident, self._fetch_file(resident, verify))
        if resident in self._tasks:
            resident.state = State.FETCHING
        return resident

    def _swap_in(self, candidates: list[Resident], surplus: list[Resident]) -> None:
        """Evict what the next model needs, and start loading it once the space is free."""
        options, loaded = self._options, self.get_loaded()
        slot_count = self.target.capacity + options.spare_slot
        required = [each for each in loaded if each not in surplus]
        plans = []
        for resident in candidates:
            if fits_memory([*required, resident], options.memory_mb):
                needed = [*required, resident]
                evictions = plan_evictions(needed, surplus, slot_count, options.memory_mb)
                can_serve = any(r.serve_rank < inf and r not in evictions for r in loaded)
                plans.append((resident, evictions, can_serve))
            else:
                reason = f"it does not fit in memory_mb={options.memory_mb:g}"
                self._fail_load(resident, ArmfulError(reason))
        if not plans:
            return
        # Prefer an order in which something can serve throughout.
        resident, evictions, _ = next((plan for plan in plans if plan[2]), plans[0])
        for evicted in reversed(evictions):
            if evicted.serve_rank < inf:
                self.rollback = evicted
            self._start_draining(evicted)
        self._advance_unwanted()
        occupants = [each for each in self._residents if each.state not in _BEFORE_LOAD]
        slot_holders = [
            r for r in occupants if r.state in _ALWAYS_HOLD_SLOT or not self._is_overdue(r)
        ]
        if not fits_memory([*occupants, resident], options.memory_mb):
            draining = self._get_residents(State.DRAINING)
            self.is_blocked_by_pick = any(map(self._is_overdue, draining))
        elif fits_slots([*slot_holders, resident], slot_count) or not resident.takes_slot:
            resident.state = State.LOADING
            self._start_task(resident, self._load_model(resident))

    async def _fetch_file(self, resident: Resident, fetch: Callable[[], object]) -> None:
        try:
            await run_in_thread(fetch)
            resident.state = State.FETCHED
        except Exception as error:
            if resident in self._residents:
                self._fail_load(resident, error)

    async def _load_model(self, resident: Resident) -> None:
        options, file, started_at = self._options, resident.file, monotonic()
        call = asyncio.ensure_future(self._runner.call(options.load, resident.arm))
        try:
            while not call.done():
                last_progress = monotonic() if file.is_fetching else file.fetched_at
                remaining = max(started_at, last_progress) + options.timeout - monotonic()
                if remaining <= 0:
                    reason = f"load did not return within load_timeout={options.timeout:g} s"
                    self._fail_load(resident, ArmfulError(reason))
                    self._reconcile()
                    break
                await asyncio.wait([call], timeout=remaining)
            resident.value = await call
        except Exception as error:
            self._reads_path |= file.was_requested
            if resident in self._residents:
                self._fail_load(resident, error)
            return
        finally:
            call.cancel()
        if file.was_requested or is_fetchable(resident.model):
            self._reads_path = file.was_requested
        if resident not in self._residents:  # it was slow, not hung, so allow the next one longer
            options.timeout = max(options.timeout, 2 * (monotonic() - started_at))
        if resident in self._residents and self._loop:
            self._mark_loaded(resident, is_new=True)
        else:
            await self._unload_model(resident)

    def _mark_loaded(self, resident: Resident, is_new: bool) -> None:
        resident.state = State.LOADED
        resident.token = resident.get_weak_token() or UsageToken()
        resident.get_weak_token = weakref.ref(resident.token, self._handle_token_released)
        self._update_resident(resident)
        self.retries.clear_model(resident.model)
        self._faults.clear_fault(f"load {resident.model.name}")
        self._listener.handle_models_changed(resident.model if is_new else None)

    def _fail_load(self, resident: Resident, error: Exception) -> None:
        self._residents.remove(resident)
        model = resident.model
        if self.rollback and self.rollback.model == model:
            self.rollback = None
        is_expected = isinstance(error, ArmfulError)
        reason = str(error) if is_expected else f"{type(error).__name__}: {error}"
        if not resident.file.cancelled.is_set():
            text = f"Could not load the arm {model.name!r}: {reason.rstrip('.')}."
            traceback = None if is_expected else error
            self._faults.set_fault(f"load {model.name}", text, _FAULT_SECONDS, traceback)
        is_final = self.retries.record_failure(model, is_transient(error))
        if is_final and model in self.target.models and not self.target.is_preloaded:
            self._listener.handle_load_failed(model)
        self._listener.handle_models_changed()

    def _start_draining(self, resident: Resident) -> None:
        resident.state, resident.unwanted_since = State.DRAINING, monotonic()
        self._listener.handle_models_changed()
        resident.token = None  # not earlier: until that call, another thread can pick the model

    async def _unload_model(self, resident: Resident) -> None:
        value, resident.value = resident.value, None
        try:
            if self._options.unload:
                async with asyncio.timeout(self._options.timeout):
                    await self._runner.call(self._options.unload, resident.arm, value)
        except Exception as error:
            text = f"Could not unload the arm {resident.model.name!r}: {error!r}."
            self._faults.set_fault("unload", text, _FAULT_SECONDS, error)
        with suppress(ValueError):
            self._residents.remove(resident)

    def _update_resident(self, resident: Resident, is_new: bool = False) -> None:
        """Set the fields that depend on the target."""
        target = self.target
        model = next((model for model in target.models if resident.provides(model)), None)
        if model and resident.state is not State.UNLOADING:
            if resident.state is State.LOADED and not target.is_preloaded:
                resident.model, resident.is_preloaded = model, False
            resident.size_mb = target.sizes_mb.get(model.name, 0.0)
            resident.takes_slot, resident.unwanted_since = model.name != target.fallback, inf
        elif not is_new:
            resident.unwanted_since = min(resident.unwanted_since, monotonic())
            if resident.is_preloaded:  # no decision has given its size
                resident.size_mb = self._options.memory_mb or 0.0

    def _find_resident(self, model: Model) -> Resident | None:
        return next((each for each in self._residents if each.provides(model)), None)

    def _is_loaded(self, model: Model) -> bool:
        return any(resident.provides(model) for resident in self.get_loaded())

    def _get_residents(self, state: State) -> list[Resident]:
        return [resident for resident in self._residents if resident.state is state]

    def _start_task(self, resident: Resident, work: Coroutine[Any, Any, None]) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            if self._tasks.get(resident) is task:
                del self._tasks[resident]
            self._reconcile()

        self._tasks[resident] = asyncio.create_task(work)
        self._tasks[resident].add_done_callback(finish)

    def _handle_token_released(self, _: object) -> None:
        """Runs on whichever thread dropped the last pick."""
        if loop := self._loop:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._reconcile)

    def _set_timer(self) -> None:
        now = monotonic()
        deadlines = [*map(self._get_hold_deadline, self._residents), *self.retries.get_times()]
        if self._timer:
            self._timer.cancel()
        next_time = min((time for time in deadlines if time > now - 0.01), default=inf)
        if self._loop and next_time < inf:
            self._timer = self._loop.call_later(max(next_time - now, 0.01), self._reconcile)
