"""Assigning a role to each column of a table, from the options, the names and the first rows."""

import re
from dataclasses import dataclass, replace

import numpy as np

from armful.adapters.common.options import format_option
from armful.adapters.traces import table_validation as validation
from armful.adapters.traces.batch import NAMELESS_INDEX, Batch, Table
from armful.adapters.traces.cells import DATE, is_number, is_time, parse_times
from armful.adapters.traces.predictions import compute_losses, holds_predictions
from armful.adapters.traces.recording import (
    ReadOptions,
    check_arm_count,
    expand_patterns,
    format_names,
)
from armful.adapters.traces.roles import find_column, find_columns, has_role
from armful.adapters.traces.scale import Scale
from armful.engine.core.arrays import Floats
from armful.engine.core.losses import LossFunction
from armful.engine.protocol.errors import ArmfulError

_MALFORMED_NUMBER = re.compile(
    r"[-+−<>~$]?\s*[.,]?\d.*|#.*|n/?a|nan|null|none|-?inf|[-?]|[\[{].*|", re.I
)
_INDEX_ROLES = ("step", "time", "index", "id", "counter")
_SAMPLE_ROW_COUNT = 1000


@dataclass(frozen=True)
class Layout:
    columns: dict[str, str]
    """By role: device, context, group, step, label and, in a long table only, arm."""
    value_columns: list[str]
    """The losses or predictions: one column for each arm, or a long table's single column."""
    other_columns: list[str]
    scale: Scale
    loss_function: LossFunction | None

    def read_losses(self, batch: Batch) -> Floats:
        """Return the losses of `batch`, scaled to 0..1, with a column for each value column."""
        if self.loss_function is None:
            return batch.parse_losses(self.value_columns, self.scale)
        losses = compute_losses(
            batch, self.value_columns, self.columns["label"], self.loss_function
        )
        self.scale.check_range(losses, batch.source, batch.rows, self.value_columns, "the loss ")
        return self.scale.to_losses(losses)


def infer_layout(table: Table, first_batch: Batch, options: ReadOptions) -> Layout:
    """Return the table's layout. Raises ArmfulError if more than one reading is plausible."""
    source, columns = table.name, dict(options.columns)
    expand_patterns(source, "column", columns.values(), table.columns)
    excluded = {
        *expand_patterns(source, "column", options.ignore, table.columns),
        *columns.values(),
    }
    # A Weights & Biases export repeats each series as its minimum and its maximum.
    excluded |= {f"{name}__{bound}" for name in table.columns for bound in ("MIN", "MAX")}
    unassigned = [name for name in table.columns if name not in excluded]
    roles = ["device", "context", "group", "step", *(["label"] if options.loss_function else [])]
    for role in roles:
        candidates = [
            name for name in find_columns(unassigned, role) if name not in (options.arms or ())
        ]
        if candidates and role not in columns and (role != "group" or "device" in columns):
            columns[role] = candidates[0]
            unassigned.remove(candidates[0])
    if options.loss_function and "label" not in columns:
        raise ArmfulError(
            f"{source}: a loss function needs labels. Name their column with "
            f"{format_option('label_column')}, among {format_names(unassigned)}."
        )
    validation.reject_staged_trace(source, unassigned)
    if "device" in columns:  # steps increase only within a device
        first_batch = first_batch.filter_rows(first_batch.encode_column(columns["device"])[0] == 0)
    sample = first_batch.get_head(_SAMPLE_ROW_COUNT)
    layout = Layout(columns, [], unassigned, options.scale, options.loss_function)
    return _infer_long(layout, sample) or _infer_wide(layout, sample, table, options)


def _infer_long(layout: Layout, sample: Batch) -> Layout | None:
    """Return the completed `layout`, or None if no column names the arms."""
    columns, scale = dict(layout.columns), layout.scale
    arm = columns.get("arm") or find_column(layout.other_columns, "arm")
    if arm is None:
        if "loss" in columns or "prediction" in columns:
            raise validation.build_missing_role_error(sample.source, "arm", layout.other_columns)
        return None
    others = [name for name in layout.other_columns if name != arm]
    value_role = "prediction" if layout.loss_function else "loss"
    roles = ["reward", "loss"] if scale.rewards else ["loss", "reward"]
    roles = ["prediction", "value"] if layout.loss_function else [*roles, "value", "reward_metric"]
    value = columns.get("prediction") or columns.get("loss") or find_column(others, *roles)
    step = columns.get("step") or find_column(others, "time", "counter", "index")
    if step is None and (ids := find_columns(others, "id")):
        step = max(ids, key=lambda name: len(set(sample.get_texts(name))))
    others = [name for name in others if name not in (step, value)]
    if not (step and value):
        if "arm" not in columns and not np.isnan(sample.parse_numbers_or_nan([arm])).all():
            return None  # an arm that is named "model"
        if not value and not layout.loss_function:
            validation.reject_predictions(sample.source, others)
        role = value_role if step else "step"
        raise validation.build_missing_role_error(sample.source, role, others)
    if parse_times(sample.cells[step]) is None:  # times are sorted later
        validation.reject_newest_first(sample, step)
    if scale.rewards is None and has_role(value, "reward"):
        scale = replace(scale, rewards=True)
    if not layout.loss_function and scale.rewards is None and not has_role(value, "loss"):
        metrics = [arm, *find_columns(others, "metric_name")]
        names = dict.fromkeys(text for name in metrics for text in sample.get_texts(name))
        validation.reject_rewards(sample, [value], [value, *names])
    columns.update(arm=arm, step=step)
    return replace(
        layout, columns=columns, value_columns=[value], other_columns=others, scale=scale
    )


def _infer_wide(layout: Layout, sample: Batch, table: Table, options: ReadOptions) -> Layout:
    source, columns, label = sample.source, dict(layout.columns), layout.columns.get("label")
    if options.arms is not None:
        arms = expand_patterns(source, "column for the arm", options.arms, layout.other_columns)
    else:
        index = {*table.index, NAMELESS_INDEX}
        arms = [name for name in layout.other_columns if name not in index]
        if label and layout.loss_function:
            sample.encode_column(label)  # rejects an empty label
            # Predictions count up if their label does, and then only a name marks an index.
            is_trend = _is_metadata(label, sample, None)
            arms = [
                name
                for name in arms
                if not (
                    has_role(name, *_INDEX_ROLES) if is_trend else _is_metadata(name, sample, None)
                )
                and holds_predictions(sample, name, label, layout.loss_function)
            ]
        else:
            arms = [name for name in arms if _holds_losses(name, sample, layout.scale)]
            summaries = validation.find_summary_columns(sample, arms, layout.scale)
            arms = [name for name in arms if name not in summaries]
    check_arm_count(source, len(arms))
    arm_set = set(arms)
    others = [name for name in layout.other_columns if name not in arm_set]
    if not arms:
        if not label:
            validation.reject_predictions(source, others)
        raise ArmfulError(
            f"{source}: no column holds {f'predictions of {label!r}' if label else 'losses'}, "
            f"among {format_names(table.columns)}. Give each arm a column, and separate the cells "
            "with commas, semicolons or tabs."
        )
    if options.arms is None and set(others) - {NAMELESS_INDEX}:
        if all(has_role(arm, "loss", "reward", "value") or arm.lower() == "score" for arm in arms):
            raise validation.build_missing_role_error(source, "arm", others)
        counts = (len(set(sample.get_texts(name))) for name in others)
        if label and len(arms) == 1 and any(1 < count <= len(sample) / 2 for count in counts):
            raise validation.build_missing_role_error(source, "arm", others)
    layout = replace(layout, columns=columns, value_columns=arms, other_columns=others)
    validation.validate_arms(sample, layout, options)
    for name in [*filter(None, [columns.get("step")]), *others]:
        validation.reject_newest_first(sample, name)
    if "step" not in columns and "device" in columns:
        times = [
            name for name in find_columns(others, "time") if validation.is_ordered(sample, name)
        ]
        if times:
            columns["step"] = times[0]
            others.remove(times[0])
    return layout


def _holds_losses(name: str, sample: Batch, scale: Scale) -> bool:
    if not (len(numbers := _get_numbers(sample, name)) * 2 > len(sample)):
        # A column of malformed numbers stays an arm, so that its first bad cell is reported.
        texts = sample.get_texts(name)
        word_count = sum(not (is_number(t) or _MALFORMED_NUMBER.fullmatch(t)) for t in texts)
        if word_count * 2 > len(texts) or (word_count and not len(numbers)):
            return False
    return not _is_metadata(name, sample, scale)


def _get_numbers(sample: Batch, name: str) -> Floats:
    values = sample.parse_numbers_or_nan([name])[:, 0]
    return values[~np.isnan(values)]


def _is_metadata(name: str, sample: Batch, scale: Scale | None) -> bool:
    """Return whether a column is an index, a counter or a time. `scale` is None for predictions."""
    if is_time(sample.cells[name]) or has_role(name, "id"):
        return True
    values, has_index_name = _get_numbers(sample, name), has_role(name, "step", "time", "index")
    if not len(values):
        return has_index_name or any(map(DATE.search, set(sample.get_texts(name))))
    if not has_index_name and not _is_counter(name, values, scale.high if scale else 0):
        return False
    if scale and _could_be_losses(name, values, scale):
        raise ArmfulError(
            f"{sample.source}: column {name!r} could be an arm, or an index or a time. Leave it "
            f"out with {format_option('ignore', [name])}, or list the arms with "
            f"{format_option('arms')}."
        )
    return True


def _is_integral(values: Floats) -> bool:
    return bool((values == np.floor(values)).all())


def _could_be_losses(name: str, values: Floats, scale: Scale) -> bool:
    """Return whether a column that has the name or the values of a counter lacks the other."""
    if not scale.contains(values) or (has_role(name, "step", "counter") and _is_integral(values)):
        return False
    if not has_role(name, "step", "time", "index"):
        return True
    is_sorted = len(values) == 1 or ((np.diff(values) >= 0).all() and values[0] < values[-1])
    is_shuffled_index = _is_integral(values) and values.max() > 1
    return not is_sorted and not is_shuffled_index


def _is_counter(name: str, values: Floats, max_loss: float) -> bool:
    """Return whether a column without an index's name holds a counter or a Unix time."""
    increments, min_count = np.diff(values), validation.MIN_SAMPLE_ROW_COUNT
    if values.min() > max(1e9, max_loss):
        return bool((increments >= 0).all())
    if not (increments > 0).all():
        return False
    if has_role(name, "counter"):
        return len(values) >= (3 if _is_integral(values) else min_count)
    return len(values) >= min_count and _is_integral(values) and bool(np.ptp(increments) == 0)
