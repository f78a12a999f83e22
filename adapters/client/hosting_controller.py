"""Connects a hosting device's decisions, loaded models and serve rule."""

import asyncio
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from armful.adapters.client.arm_selector import ArmSelector
from armful.adapters.client.callbacks import CallbackRunner
from armful.adapters.client.controller import Controller
from armful.adapters.client.full_feedback import FeedbackScorer
from armful.adapters.client.model_cache import ModelCache
from armful.adapters.client.model_loader import LoaderOptions, ModelLoader
from armful.adapters.client.residency import Resident, Target, is_same_version
from armful.adapters.client.runtime import DeviceRuntime
from armful.adapters.client.validation import UNBOUNDED_LOSS_RANGE
from armful.engine.protocol.messages import (
    MAX_OFFSET,
    Hello,
    HostingDecisionMessage,
    HostingEvent,
    Model,
)

_FALLBACK_RANK = 1e308


class HostingState(Struct, array_like=True):
    """A stored format: append fields with defaults."""

    scores: list[float | None]
    paid_models: list[Model]
    scores_by_context: dict[str, list[float | None]] = {}


class InterimPick(NamedTuple):
    """A pick that is made while the current decision's arms are not all loaded."""

    epoch: str | None
    decision: int
    offset: int
    arm: str
    models: dict[str, Any]
    tokens: object


class HostingController(Controller[HostingDecisionMessage]):
    """The public attributes are read by `pick` and `report`, under the runtime's lock."""

    def __init__(
        self,
        runtime: DeviceRuntime[HostingDecisionMessage],
        options: LoaderOptions,
        cache: ModelCache,
        runner: CallbackRunner,
        scorer: FeedbackScorer | None,
        preloaded: Sequence[Model],
        tags: Sequence[str],
    ) -> None:
        self._runtime, self._runner, self.scorer = runtime, runner, scorer
        self._memory_mb, self._tags = options.memory_mb, list(tags)
        self._loader = ModelLoader(options, cache, runner, runtime.faults, self)
        self._loader.set_target(Target(preloaded, len(preloaded), is_preloaded=True))
        self.selector: ArmSelector | None = None
        self.loss_range = UNBOUNDED_LOSS_RANGE
        self.feedback_offsets: frozenset[int] = frozenset()
        self.active_models: dict[str, Any] = {}
        """The current decision's models if all of them are loaded, and otherwise empty."""
        self.active_tokens: object = None
        self._paid_models = list(preloaded)
        """On the device already, so that loading them is no switch."""
        self._loaded: list[Resident] = []
        self._wanted: dict[str, Resident] = {}
        self._last_active: dict[str, Resident] = {}
        self._last_lease: tuple[str | None, int, int] = (None, 0, 0)  # epoch, id, next offset
        self._reported_names: list[str] | None = None
        self._unserved_count = 0
        self._scorer_task: asyncio.Task[None] | None = None

    def pick_while_loading(self, context: str | None) -> InterimPick | None:
        """Count a pick past the end of the last lease, so that a slow load uses up no new one."""
        arm = self.selector and self.selector.choose_among(self._wanted, context)
        served = self._wanted[arm] if arm else self._get_best_resident()
        if served is None:
            self._unserved_count += 1
            return None
        epoch, decision_id, offset = self._last_lease
        self._last_lease = (epoch, decision_id, min(offset + 1, MAX_OFFSET))
        name = served.model.name
        if self._last_active.get(name, served).model != served.model:
            decision_id = 0  # that lease would credit the loss to another version of the arm
        scored = self._wanted if self.selector is None else self._last_active
        used = {key: each for key, each in scored.items() if each in self._loaded} | {name: served}
        models = {key: each.value for key, each in used.items()}
        tokens = [each.token for each in used.values()]
        return InterimPick(epoch, decision_id, offset, name, models, tokens)

    def build_hello(self) -> Hello:
        return Hello(
            full_feedback=self.scorer is not None,
            arms=list(dict.fromkeys(model.name for model in self._paid_models)),
            reports_loads=True,
            memory_mb=self._memory_mb,
            tags=self._tags or None,
        )

    def apply_decision(self, decision: HostingDecisionMessage) -> None:
        selector, previous = ArmSelector(decision, self.selector), self._runtime.decision
        if previous and self._runtime.pick_count:
            self._last_lease = (previous.epoch, previous.id, self._runtime.pick_count)
        self._rank_residents()  # by the scores that they reached under the previous decision
        self.selector, self.loss_range = selector, decision.loss_range
        self.feedback_offsets = frozenset(decision.full_feedback_at if self.scorer else ())
        scores = selector.get_scores()
        names = [decision.fallback, *sorted(scores, key=scores.__getitem__)]
        described = {model.name: model for model in decision.models}
        models = [described.get(name) or Model(name) for name in dict.fromkeys(names) if name]
        self._paid_models = [
            next((model for model in models if is_same_version(paid, model)), paid)
            if self._loader.target.is_preloaded
            else paid
            for paid in self._paid_models
        ]
        capacity = max(decision.capacity, len(models) - bool(decision.fallback))
        self._loader.set_target(Target(models, capacity, decision.fallback, decision.sizes_mb))
        self._update_models()

    def dump_state(self) -> Any:
        scores, by_context = self.selector.dump_scores() if self.selector else ([], {})
        return scores, self._paid_models, by_context

    def restore_state(self, decision: HostingDecisionMessage, state: Any) -> None:
        saved = msgspec.convert(state, HostingState)
        self.apply_decision(decision)
        assert self.selector
        self.selector.restore_scores(saved.scores, saved.scores_by_context)
        self._paid_models = saved.paid_models

    def start(self) -> None:
        self._loader.start()
        if self.scorer:
            self._scorer_task = asyncio.create_task(self.scorer.run())

    def stop(self) -> None:
        self._loader.stop()
        if self._scorer_task:
            self._scorer_task.cancel()

    async def release_resources(self) -> None:
        try:
            await self._loader.unload_all()
        finally:
            self._runner.close()

    def report_progress(self) -> None:
        if self._unserved_count or self._has_unreported_models():
            self._report_state()

    def is_ready(self) -> bool:
        target = self._loader.target
        lacks_fallback = target.fallback is not None and target.fallback not in self._wanted
        if lacks_fallback and not self._loader.retries.has_failed(target.models[0]):
            return False
        return bool(self.active_models) or self._get_best_resident() is not None

    def is_decision_active(self) -> bool:
        return bool(self.active_models)

    def has_pending_events(self) -> bool:
        return self.scorer is not None and self.scorer.pending_count > 0

    def check_wait(self) -> bool:
        self._loader.note_waiting_caller()
        return not self._loader.is_blocked_by_pick

    def handle_models_changed(self, newly_loaded: Model | None = None) -> None:
        loader = self._loader
        with self._runtime.lock:
            is_switch = newly_loaded is not None and newly_loaded not in self._paid_models
            if newly_loaded and is_switch:
                self._paid_models.append(newly_loaded)
                is_switch = newly_loaded.name != loader.target.fallback
            self._update_models()
            if is_switch or self._has_unreported_models():
                self._report_state(loaded=newly_loaded if is_switch else None)
        self._runtime.notify_waiters()

    def handle_load_failed(self, model: Model) -> None:
        self._report_state(failed=model)

    def handle_loader_stalled(self) -> None:
        self._runtime.notify_waiters()

    def _update_models(self) -> None:
        """Derive what picks can use from the loader's state. The lock is held."""
        loader = self._loader
        self._loaded = loader.get_loaded()
        self._wanted = {
            model.name: resident
            for model in loader.target.models
            for resident in self._loaded
            if resident.provides(model)
        }
        self.active_models, self.active_tokens = {}, None
        if self.selector is None:
            self._last_active = self._wanted
        elif self._wanted.keys() >= set(self.selector.arms):
            self._last_active = {arm: self._wanted[arm] for arm in self.selector.arms}
            self.active_models = {arm: each.value for arm, each in self._last_active.items()}
            self.active_tokens = [each.token for each in self._last_active.values()]
        self._rank_residents()
        kept = [*loader.target.models, *(each.model for each in self._loaded)]
        kept += [loader.rollback.model] if loader.rollback and not self.active_models else []
        self._paid_models = [model for model in self._paid_models if model in kept]

    def _rank_residents(self) -> None:
        scores: Mapping[str, float] = self.selector.get_scores() if self.selector else {}
        for index, (name, resident) in enumerate(self._wanted.items()):
            rank = scores.get(name, inf) if self.selector else index
            if name == self._loader.target.fallback:
                rank = min(rank, _FALLBACK_RANK)
            # An arm that served before may continue until the decision that shadows it is active.
            if rank < inf or self.active_models:
                resident.serve_rank = rank

    def _get_best_resident(self) -> Resident | None:
        servable = (resident for resident in self._loaded if resident.serve_rank < inf)
        return min(servable, key=lambda resident: resident.serve_rank, default=None)

    def _get_loaded_names(self) -> list[str]:
        return sorted({resident.model.name for resident in self._loaded})

    def _has_unreported_models(self) -> bool:
        return self.selector is not None and self._get_loaded_names() != self._reported_names

    def _report_state(self, loaded: Model | None = None, failed: Model | None = None) -> None:
        with self._runtime.lock:
            self._reported_names = self._get_loaded_names()
            event = HostingEvent(
                seq=0,
                decision=0,
                hosted=self._reported_names,
                loaded=[loaded.name] if loaded else None,
                failed=[failed.name] if failed else None,
                unserved=self._unserved_count or None,
            )
            self._unserved_count = 0
            self._runtime.append_state_event(event, urgent=failed is not None)
