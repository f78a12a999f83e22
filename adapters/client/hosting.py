"""A device that hosts a few models and picks one for each input."""

import logging
import random
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any, ClassVar, Unpack

from armful.adapters.client.callbacks import CallbackRunner
from armful.adapters.client.full_feedback import FeedbackScorer
from armful.adapters.client.hosting_controller import HostingController
from armful.adapters.client.interfaces import AsyncInterface, BlockingInterface, DeviceInterface
from armful.adapters.client.local_model import LocalModel
from armful.adapters.client.model_cache import ModelCache
from armful.adapters.client.model_download import Downloader, DownloadHeaders
from armful.adapters.client.model_loader import LoaderOptions
from armful.adapters.client.pick import Pick, StepEvent, build_ticket, decode_pick
from armful.adapters.client.pick_pacer import PickPacer
from armful.adapters.client.runtime import DeviceRuntime, RuntimeOptions
from armful.adapters.client.tickets import encode_ticket
from armful.adapters.client.validation import (
    validate_losses,
    validate_number,
    validate_short_text,
)
from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.messages import (
    MAX_CONTEXT_LENGTH,
    MAX_PREDICTION_ID_LENGTH,
    HostingDecisionMessage,
    Model,
)

logger = logging.getLogger("armful.client")

_NO_INPUT: Any = object()
_MAX_TAG_COUNT = 64


class HostingDevice(DeviceInterface[HostingDecisionMessage]):
    """The methods that `Device` and `AsyncDevice` share. None of them waits for the network.

    Args:
        app: The app's name in the engine's config.
        device: This device's id, unique within the app.
        load: Takes an arm, with `name`, `uri`, `sha256` and `path`, and returns its model.
        unload: Takes an arm and its model, and frees the model.
        score_all: Takes an input, and returns every arm's loss. It enables full feedback.
        arms: The models that are on the device already.
        memory_mb: The budget for the loaded arms' `size_mb`.
        tags: The device's capabilities, matched against each arm's `requires`.
        spare_slot: Load a new model before unloading the old one, if `memory_mb` allows.
        score_unserved: The share of picks whose `models` has every hosted arm, from 0 to 1.
        load_timeout: Seconds after which a callback's call is abandoned.
        download_headers: HTTP request headers for `arm.path`, by origin.
        download_timeout: Seconds without progress after which a download fails.
        cache_megabytes: The limit on the size of the downloaded files.
        model_directory: The only directory that a `file` URI may name.
        options: The broker, group and spool settings of every kind of device.
    """

    _controller: HostingController
    _has_own_loop: ClassVar[bool]

    def __init__(
        self,
        app: str,
        device: str,
        *,
        load: Callable[[LocalModel], Any],
        unload: Callable[[LocalModel, Any], Any] | None = None,
        score_all: Callable[[Any], Any] | None = None,
        arms: Iterable[str | Model] = (),
        memory_mb: float | None = None,
        tags: Iterable[str] = (),
        spare_slot: bool = False,
        score_unserved: float = 1.0,
        load_timeout: float = 60.0,
        download_headers: DownloadHeaders | None = None,
        download_timeout: float = 20.0,
        cache_megabytes: float = 2048.0,
        model_directory: str | Path | None = None,
        **options: Unpack[RuntimeOptions],
    ) -> None:
        runtime = self._runtime = DeviceRuntime(app, device, HostingDecisionMessage, **options)
        if not 0 <= score_unserved <= 1:
            raise ArmfulError(f"score_unserved must be from 0 to 1, not {score_unserved!r}.")
        for name, callback in (("load", load), ("unload", unload), ("score_all", score_all)):
            if not callable(callback) and (callback is not None or name == "load"):
                raise ArmfulError(f"{name} must be a function, not a {type(callback).__name__}.")
        if memory_mb is not None:
            memory_mb = min(validate_number(memory_mb, "memory_mb"), 1e12)
        timeout = validate_number(load_timeout, "load_timeout")
        cache = ModelCache(
            runtime.directory / "models",
            int(min(validate_number(cache_megabytes, "cache_megabytes") * 2**20, 2**62)),
            Downloader(
                download_headers or {}, validate_number(download_timeout, "download_timeout")
            ),
            Path(model_directory).expanduser().absolute() if model_directory else None,
        )
        has_own_loop = self._has_own_loop
        runner = CallbackRunner(isolate_async=has_own_loop)
        self._controller = HostingController(
            runtime,
            LoaderOptions(load, unload, bool(spare_slot), memory_mb, timeout),
            cache,
            runner,
            FeedbackScorer(runtime, runner, score_all, timeout) if score_all else None,
            _validate_preloaded(arms),
            _validate_tags(tags),
        )
        self._pacer = PickPacer(lambda: has_own_loop and runtime.online)
        self._score_unserved, self._random = float(score_unserved), random.Random(device)

    def pick(self, input: Any = _NO_INPUT, *, context: str | None = None) -> Pick | None:
        """Choose the model for one input. Returns None while no model can serve.

        Args:
            input: What `score_all` gets a copy of, if full feedback is bought on this step.
            context: Short text that describes the input, such as "night".
        """
        if context is not None and not (
            type(context) is str and 0 < len(context) <= MAX_CONTEXT_LENGTH and context.isascii()
        ):
            context = validate_short_text(context, "context")
        runtime, controller = self._runtime, self._controller
        with runtime.lock:
            if not runtime.is_open:
                runtime.raise_not_open()
            decision, selector = runtime.decision, controller.selector
            if (models := controller.active_models) and decision and selector:
                epoch: str | None = decision.epoch
                decision_id, offset = decision.id, runtime.count_pick()
                arm, tokens = selector.choose_arm(offset, context), controller.active_tokens
                needs_feedback = offset in controller.feedback_offsets
                is_overdue = offset >= decision.steps
            elif interim := controller.pick_while_loading(context):
                epoch, decision_id, offset, arm, models, tokens = interim
                needs_feedback, is_overdue = False, True
            else:
                return None
            event = StepEvent(0, decision_id, offset, arm, epoch, runtime.origin, context)
        now = monotonic()
        if is_overdue:
            self._pacer.pace_pick(now, decision_id)
        if self._score_unserved < 1.0 and self._random.random() >= self._score_unserved:
            models = {arm: models[arm]}
        pick = Pick(
            arm, models[arm], models, event, runtime.tickets.clock_base + now, runtime, tokens
        )
        if needs_feedback:
            pick._needs_feedback = True
            if input is not _NO_INPUT:
                self._buy_feedback(pick, input)
        return pick

    def report(
        self, pick: Pick | str, losses: float | Mapping[str, float], input: Any = _NO_INPUT
    ) -> bool:
        """Report a pick's losses, now or much later, and release the pick.

        Returns False, and counts nothing, if the ticket has expired or this process has just
        reported it. The engine counts a pick once in any case.

        Args:
            pick: A pick or its ticket.
            losses: The losses by arm, or the served arm's loss alone.
            input: Replaces the input of `pick`, when `score_all` needs the label too.
        """
        runtime, controller = self._runtime, self._controller
        if type(pick) is not Pick:
            pick = decode_pick(pick, runtime)
        event = pick._event
        if type(losses) is not dict and not hasattr(losses, "items"):
            losses = {event.served: losses}
        by_arm = validate_losses(losses, controller.loss_range)
        if event.served not in by_arm:
            raise ArmfulError(f"The losses must include that of the served arm, {event.served!r}.")
        with runtime.lock:
            if not runtime.is_open:
                runtime.raise_not_open()
            is_new = not pick._is_reported
            if is_new and (
                pick._has_ticket or monotonic() - pick._picked_at > runtime.tickets.max_apparent_age
            ):
                is_new = runtime.tickets.mark_reported(build_ticket(pick))
            if is_new:
                event.losses = by_arm
                runtime.append_event(event)
                if selector := controller.selector:
                    selector.apply_losses(by_arm, event.context)
            pick._is_reported, pick._tokens = True, None
        if pick._needs_feedback and is_new:
            self._buy_feedback(pick, input)
        return is_new

    def record(self, pick: Pick | str, predictions: Any, prediction_id: object = None) -> str:
        """Spool a pick's predictions for a label that will reach the engine, and release the pick.

        Returns the prediction id, which the label must carry.

        Args:
            pick: A pick or its ticket.
            predictions: The predictions by arm, or the served arm's prediction alone. Each is a
                JSON value, or an array with `tolist`.
            prediction_id: Text, an integer or a UUID that is unique within the app. The default
                is the pick's ticket.
        """
        runtime = self._runtime
        if type(pick) is not Pick:
            pick = decode_pick(pick, runtime)
        event = pick._event
        if type(predictions) is not dict:
            is_by_arm = isinstance(predictions, Mapping)
            predictions = dict(predictions) if is_by_arm else {event.served: predictions}
        if event.served not in predictions:
            raise ArmfulError(
                f"The predictions must include that of the served arm, {event.served!r}."
            )
        if prediction_id is None:
            id_text = encode_ticket(build_ticket(pick))
        else:
            id_text = _format_id(prediction_id)
        with runtime.lock:
            if not runtime.is_open:
                runtime.raise_not_open()
            event.losses, event.prediction_id, event.predictions = None, id_text, predictions
            try:
                runtime.append_event(event)
            except (TypeError, ValueError, OverflowError, RecursionError) as error:
                raise ArmfulError(f"The predictions must be JSON values: {error}.") from None
            finally:
                event.prediction_id = event.predictions = None
        pick._tokens = None
        return id_text

    def _buy_feedback(self, pick: Pick, input: Any) -> None:
        if input is _NO_INPUT:
            logger.warning("full feedback was requested, but neither pick nor report got an input")
        elif scorer := self._controller.scorer:
            pick._needs_feedback = False
            scorer.submit(build_ticket(pick), input)


class Device(HostingDevice, BlockingInterface[HostingDecisionMessage]):
    """A device for blocking code. Use it in a `with` block."""

    _has_own_loop = True


class AsyncDevice(HostingDevice, AsyncInterface[HostingDecisionMessage]):
    """A device for asyncio code. Use it in an `async with` block."""

    _has_own_loop = False


def _format_id(prediction_id: object) -> str:
    if not isinstance(prediction_id, str):
        if not (hasattr(prediction_id, "__index__") or hasattr(prediction_id, "urn")):
            raise ArmfulError(
                f"prediction_id must be text, an integer or a UUID, not {prediction_id!r:.100}."
            )
        prediction_id = str(prediction_id)
    if text := validate_short_text(prediction_id, "prediction_id", MAX_PREDICTION_ID_LENGTH):
        return text
    raise ArmfulError("prediction_id must not be empty.")


def _validate_preloaded(arms: Iterable[str | Model]) -> list[Model]:
    items = [arms] if isinstance(arms, str) else list(arms)
    if not all(isinstance(item, str | Model) for item in items):
        raise ArmfulError(f"arms must be a list of names, not {items!r}.")
    return list(dict.fromkeys(Model(str(arm)) if isinstance(arm, str) else arm for arm in items))


def _validate_tags(tags: Iterable[str]) -> list[str]:
    items = [tags] if isinstance(tags, str) else list(tags)
    if len(items) > _MAX_TAG_COUNT:
        raise ArmfulError(f"tags has {len(items)} items; the limit is {_MAX_TAG_COUNT}.")
    return sorted({text for item in items if (text := validate_short_text(item, "A tag"))})
