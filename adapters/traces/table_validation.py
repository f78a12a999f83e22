"""Rejecting tables that would parse without an error, and give a wrong result."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from armful.adapters.common.options import format_option, format_staged_usage
from armful.adapters.traces.batch import NAMELESS_INDEX, Batch
from armful.adapters.traces.cells import DATE, encode_texts, is_number, is_text, parse_times
from armful.adapters.traces.recording import ReadOptions, format_names, matches_pattern
from armful.adapters.traces.roles import find_column, find_columns, has_role
from armful.adapters.traces.scale import Scale
from armful.engine.core.losses import BUILTIN_LOSSES
from armful.engine.protocol.errors import ArmfulError

if TYPE_CHECKING:
    from armful.adapters.traces.layout import Layout

MIN_SAMPLE_ROW_COUNT = 8
"""Fewer rows than this show a pattern too often by chance."""

_SUMMARY_ROW = re.compile(r"(grand )?totals?|sum|mean|average|avg\.?|overall", re.IGNORECASE)
_SUMMARY_COLUMNS = (
    ({"mean", "average", "avg"}, np.mean),
    ({"median"}, np.median),
    ({"total", "sum"}, np.sum),
    ({"best", "worst", "min", "minimum", "lowest"}, np.min),
    ({"best", "worst", "max", "maximum", "highest"}, np.max),
)


def build_missing_role_error(source: str, role: str, candidates: Sequence[str]) -> ArmfulError:
    names = [name for name in candidates if name != NAMELESS_INDEX]
    option = format_option(f"{role}_column", names[0] if len(names) == 1 else None)
    among = f", among {format_names(names)}" if len(names) > 1 else ""
    return ArmfulError(
        f"{source}: this looks like a long table, with a row for each step and arm, but it has no "
        f"{role} column. Name it with {option}{among}."
    )


def build_served_only_error(source: str) -> ArmfulError:
    return ArmfulError(
        f"{source}: this looks like a production log, since a step has the loss of only the model "
        "that served it. Replay needs every model's loss at every step, as a policy may choose "
        "any of them. Run all the candidate models on a sample of logged, labelled inputs, and "
        "save a column of predictions for each model beside the label. Read that table with "
        f"{format_option('label_column')} and {format_option('loss')}."
    )


def validate_arms(sample: Batch, layout: "Layout", options: ReadOptions) -> None:
    """Reject a wide table whose arm columns may not be losses, or predictions, of one kind."""
    source, arms = sample.source, layout.value_columns
    listed = set(options.arms or ())
    inferred = [arm for arm in arms if arm not in listed]
    reject_minority(source, find_columns(inferred, "resource"), arms, "a cost or a latency")
    if layout.loss_function:
        if not listed and len(predictions := find_columns(arms, "prediction")) > 1:
            reject_minority(source, [a for a in arms if a not in predictions], arms, "an input")
        reject_minority(source, _find_labels(inferred), arms, "a second label")
        return
    if layout.scale.rewards is None and not all(has_role(arm, "error_metric") for arm in arms):
        others = layout.other_columns if options.expects_labels or not listed else []
        reject_predictions(source, [*inferred, *find_columns(others, "label")])
    elif _find_labels(inferred):
        reject_predictions(source, inferred)
    values = sample.parse_numbers_or_nan(arms)
    is_present = np.isfinite(values)
    if (is_present.sum(axis=1) == 1).all() and is_present.any(axis=0).sum() > 1:
        raise build_served_only_error(source)
    if not listed:
        _reject_transposed(sample, arms, layout.other_columns)
    if not listed and "device" not in layout.columns and len(sample) >= MIN_SAMPLE_ROW_COUNT:
        ids = [
            arm
            for arm, column in zip(arms, values.T, strict=True)
            if not (column != np.floor(column)).any()
        ]
        # Among 0/1 losses, "edge" is a model's name and not a device id.
        ids = [arm for arm in ids if len(ids) < len(arms) or not has_role(arm, "fleet_key")]
        reject_unnamed_fleet(sample, layout.columns.get("step"), [*layout.other_columns, *ids])
    rewards = find_columns(arms, "reward_metric")
    if layout.scale.rewards and rewards:
        reject_minority(source, find_columns(inferred, "error_metric"), arms, "a loss")
    if layout.scale.rewards is None:
        if find_column(arms, "error_metric"):
            reject_minority(source, [a for a in rewards if a not in listed], arms, "a score")
        # A single arm that the user listed may well be called "high-accuracy".
        is_model_name = len(rewards) == 1 < len(arms) and rewards[0] in listed
        reject_rewards(sample, arms, [] if is_model_name else arms)
        _reject_correctness(source, arms, values)


def reject_minority(source: str, suspects: list[str], arms: list[str], kind: str) -> None:
    """Reject `suspects`, which look like `kind`, unless all the `arms` do."""
    if not 0 < len(suspects) < len(arms):
        return
    glob = re.sub(r"^.*(?=[\W_][^\W_]+$)", "*", suspects[0])  # "a|total_cost" gives "*_cost"
    is_exact = len(suspects) > 1 and suspects == [a for a in arms if matches_pattern(a, glob)]
    raise ArmfulError(
        f"{source}: column {suspects[0]!r} looks like {kind}, not an arm. Leave it out with "
        f"{format_option('ignore', [glob] if is_exact else suspects[:20])}, or list the arms by "
        f"name with {format_option('arms')}."
    )


def _find_labels(columns: Sequence[str]) -> list[str]:
    # Beside x or z, y is an arm's name.
    return [c for c in find_columns(columns, "label") if c != "y" or not {"x", "z"} & {*columns}]


def reject_predictions(source: str, columns: Sequence[str]) -> None:
    """Reject `columns` if their names suggest labels or predictions, and not losses."""
    columns = [name for name in columns if not has_role(name, "error_metric")]
    labels = _find_labels(columns)[:1]
    if suspects := labels or find_columns(columns, "prediction"):
        fix = format_option("ignore", labels) if labels else format_option("rewards", False)
        raise ArmfulError(
            f"{source}: column {suspects[0]!r} suggests predictions and labels, not losses. Add "
            f"{format_option('label_column', *labels)} and {format_option('loss', 'zero_one')} (or "
            f"{', '.join(list(BUILTIN_LOSSES)[1:])}). If the arms hold losses, add {fix}."
        )


def reject_rewards(sample: Batch, columns: Sequence[str], names: Sequence[str]) -> None:
    """Reject `columns` if their values, the file's name or `names` suggest higher is better."""
    unnamed = [name for name in columns if not has_role(name, "error_metric")]
    first_row = sample.get_head(1)
    booleans = [c for c in unnamed if first_row.get_texts(c)[0].lower() in ("true", "false")]
    if name := find_column(names, "reward_metric"):
        evidence = f"column {name!r}" if name in columns else repr(name)
        mixed = len(find_columns(columns, "reward_metric")) * 2 < len(columns)
        evidence += f" (to leave it out, add {format_option('ignore', [name])})" * (
            mixed and name in columns
        )
    elif booleans:
        evidence = f"True and False in column {booleans[0]!r}"
    elif unnamed and has_role(Path(sample.source).name, "reward_metric"):
        evidence = "the file's name"
    else:
        return
    raise _build_direction_error(sample.source, evidence)


def _reject_correctness(source: str, arms: Sequence[str], values: np.ndarray) -> None:
    """Reject 0/1 values by which even the best arm would be wrong on most steps."""
    means = values.mean(axis=0)
    is_binary = np.isin(values, (0, 1)).all() and np.ptp(means) > 0
    is_named = find_column([*arms, Path(source).name], "error_metric")
    if is_binary and not is_named and means.min() > 0.5 + 0.5 / np.sqrt(len(values)):
        raise _build_direction_error(source, f"a majority of 1s in every arm, such as {arms[0]!r},")


def _build_direction_error(source: str, evidence: str) -> ArmfulError:
    return ArmfulError(
        f"{source}: {evidence} suggests that higher is better, but values are read as losses. Add "
        f"{format_option('rewards', True)}, or {format_option('rewards', False)} if lower is "
        "better."
    )


def reject_staged_trace(source: str, columns: Sequence[str]) -> None:
    names = {name.casefold() for name in columns}
    for name in columns:
        action, _, field = name.casefold().rpartition(".")
        if field == "feedback" and f"{action}.loss" in names:
            raise ArmfulError(
                f"{source}: column {name!r} belongs to a staged trace, which needs its app's "
                f"config. Replay it with {format_staged_usage()}."
            )


def _get_order_keys(batch: Batch, column: str) -> np.ndarray | None:
    keys = parse_times(batch.cells[column])
    keys = batch.parse_numbers_or_nan([column])[:, 0] if keys is None else keys
    return None if np.isnan(keys).any() else keys


def is_ordered(sample: Batch, column: str) -> bool:
    """Return whether `column` holds only numbers, ISO times or dates."""
    has_keys = _get_order_keys(sample, column) is not None
    return has_keys or all(map(DATE.search, sample.get_texts(column)))


def reject_unnamed_fleet(batch: Batch, step_column: str | None, others: Sequence[str]) -> None:
    """Reject rows that one of `others` divides among devices, by its name or by repeated times."""
    clock = step_column or find_column(others, "time")
    candidates = [name for name in others if name != clock]
    keys = _get_order_keys(batch, clock) if clock and candidates else None
    if keys is None or (np.diff(keys) > 0).all():
        keys, candidates = None, find_columns(candidates, "fleet_key")
    for name in candidates:
        codes, values = encode_texts(batch.cells[name])
        if len(values) < 2 or (len(values) * 2 > len(batch) and not has_role(name, "fleet_key")):
            continue
        order = np.argsort(codes, kind="stable")
        is_new_device = np.diff(codes[order]) > 0
        if (has_role(name, "fleet_key") and len(values) < len(batch)) or (
            keys is not None and (is_new_device | (np.diff(keys[order]) > 0)).all()
        ):
            raise ArmfulError(
                f"{batch.source}: column {name!r} seems to identify devices, such as "
                f"{format_names(values[:2])}. Add {format_option('device_column', name)}, or "
                f"{format_option('ignore', [name])} to replay all the rows as one device."
            )


def reject_newest_first(sample: Batch, column: str) -> None:
    cells = sample.cells[column]
    if (times := parse_times(cells)) is not None:
        is_descending = times[0] > times[-1] and (np.diff(times) <= 0).all()
    else:
        is_descending = is_text(cells) and _are_dates_descending(sample.get_texts(column))
    if is_descending:
        fix = f"Sort oldest first, or add {format_option('ignore', [column])}."
        raise sample.build_error(0, column, f"the newest row is first. {fix}")


def _are_dates_descending(texts: list[str]) -> bool:
    """Return whether dates descend if read day first or month first, and ascend in neither."""
    if not DATE.search(texts[0]):
        return False
    from dateutil.parser import parse

    distinct = [text for text in dict.fromkeys(texts) if DATE.search(text)]

    def is_monotonic(sign: int, day_first: bool) -> bool:
        times = (parse(text, dayfirst=day_first, ignoretz=True) for text in distinct)
        with suppress(ValueError, OverflowError):
            return all(sign * (b - a).total_seconds() > 0 for a, b in pairwise(times))
        return False

    descends = is_monotonic(-1, False) or is_monotonic(-1, True)
    return descends and not (is_monotonic(1, False) or is_monotonic(1, True))


def _is_step_value(text: str) -> bool:
    return is_number(text) or bool(DATE.search(text))


def reject_summary_row(first: Batch, last: Batch, columns: Sequence[str]) -> None:
    """Reject a last row of means or totals, which would otherwise be read as a step."""
    for column in columns:
        text = last.filter_rows(last.rows == last.rows[-1]).get_texts(column)[0].strip(" :")
        head = first.get_head(min(MIN_SAMPLE_ROW_COUNT, len(first) - (first is last)))
        earlier = head.get_texts(column)
        is_numbered = len(earlier) == MIN_SAMPLE_ROW_COUNT and all(map(_is_step_value, earlier))
        if _SUMMARY_ROW.fullmatch(text) and text not in earlier:
            raise last.build_error(-1, column, f"{text!r} marks a summary row. Remove the row.")
        if is_numbered and column == columns[0] and not re.search(r"\d", text):
            raise last.build_error(
                -1,
                column,
                "unlike the first rows, this one has no date or number here. If it is a summary, "
                "remove the row; otherwise fill the cell in.",
            )


def find_summary_columns(sample: Batch, columns: Sequence[str], scale: Scale) -> set[str]:
    """Return the columns that are named for a statistic of the others, and equal it."""
    candidates = [
        (name, statistic)
        for name in columns
        for words in [set(re.findall(r"[^\W\d_]+", name.casefold()))]
        for keywords, statistic in _SUMMARY_COLUMNS
        if words & keywords and words <= {*keywords, "loss", "error", "model", "row"}
    ]
    others = [name for name in columns if name not in dict(candidates)]
    if not candidates or len(others) < 2:
        return set()
    values, tolerance = sample.parse_numbers_or_nan(others), 0.0051 * (scale.high - scale.low)
    return {
        name
        for name, statistic in candidates
        if np.allclose(
            sample.parse_numbers_or_nan([name])[:, 0], statistic(values, 1), 0, tolerance
        )
    }


def _reject_transposed(sample: Batch, arms: Sequence[str], others: Sequence[str]) -> None:
    is_wide = len(arms) > max(len(sample), MIN_SAMPLE_ROW_COUNT) and all(map(_is_step_value, arms))
    if is_wide and others and not any(map(_is_step_value, sample.get_texts(others[0]))):
        raise ArmfulError(
            f"{sample.source}: the rows look like arms and the columns like steps. Transpose the "
            f"table, or if it is right, list the arms with {format_option('arms')}."
        )
