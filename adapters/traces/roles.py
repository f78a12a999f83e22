"""The roles that a column's name can suggest. No other module of the reader matches names."""

import re
from collections.abc import Iterable
from functools import lru_cache


def _build_word_pattern(pattern: str) -> str:
    """Return a pattern for the names that contain `pattern` as a whole word."""
    return rf"(.*_)?({pattern})\d*(_.*)?"


_ERROR_WORD = _build_word_pattern(
    "loss(es)?|err(ors?)?|wrong|incorrect|brier|r?mse|mae|wer|1_minus"
)

# Patterns match a whole name in snake case: "Camera ID" and "cameraId" are both "camera_id".
ROLE_PATTERNS = {
    # A column takes these roles by its name alone.
    "device": r"device(_?(id|name))?",
    "context": r"context",
    "group": r"(device_)?group",
    "step": r"(time_?)?step(_?(id|no|number|index))?",
    "time": r"(.+_)?(timestamp|datetime|date_time)(_.+)?|(date|time)(_(utc|stamp|s|ms))?|.+ed_at",
    "index": r"index|idx|unnamed_\d+|level_\d+|row(_?(id|no|nr|number))?|.+_step",
    "id": r".+_id",
    "prediction_id": r"prediction_?id",
    "arm": r"(served_)?(arm|model)(_?(id|name|version))?|served|variable",
    "loss": r"loss|losses|error",
    "reward": r"rewards?|accuracy|acc|correct",
    "value": r"value",
    "prediction": _build_word_pattern(
        "pred|prediction|predicted|yhat|y_hat|proba?|probability|forecast"
    )
    + "|output",
    # These may also be model names, such as YOLO's n, s, m, l and x, so the values decide.
    "counter": r"ts?|[inx]|id|no|nr|seq|round|frame|sample|tick|iter(ation)?|epoch"
    r"|.+_time|time_.+|elapsed.*|sec(ond)?s?|",
    # These make a reading doubtful until an option settles it.
    "label": r"((true|gold|gt|class|actual)_)?(labels?|class)(_id)?|y(_(true|test|val))?|true(_y)?"
    r"|(ground_?)?truth|targets?|gt|gold|actuals?|expected|observed",
    "error_metric": _ERROR_WORD,
    "reward_metric": rf"(?!{_ERROR_WORD}$)"
    + _build_word_pattern(
        "acc|accuracy|accuracies|rewards?|correct(ness)?|scores?|f1|dice|m?iou|(roc)?auc|auroc"
        "|bleu|rouge|psnr|ssim|ndcg|r2|recall|success|passed|exact_match|win_rate"
    )
    + r"|(?!(half|full|mixed|single|double|low|high)_)(.*_)?precision|.+_m_?ap\d*",
    "resource": _build_word_pattern(
        "costs?|price|usd|latency|duration|runtime|tokens|energy|confidence"
    )
    + r"|.+_(ms|time|sec(ond)?s?|mb)",
    "metric_name": r"(metric|measure)(_name)?",
    "fleet_key": r"(camera|cam|sensor|site|station|node|host(name)?|client|machine|edge|gateway"
    r"|vehicle|robot|store|serial|user)(_?(id|name|no|number))?",
}
_COMPILED_PATTERNS = {role: re.compile(pattern) for role, pattern in ROLE_PATTERNS.items()}


@lru_cache(1 << 14)
def _to_snake_case(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z](?!tamp))", "_", name[:200])
    return re.sub(r"[\W_]+", "_", spaced.casefold()).strip("_")


def has_role(name: str, *roles: str) -> bool:
    """Return whether the column `name` suggests any of `roles`."""
    return any(_COMPILED_PATTERNS[role].fullmatch(_to_snake_case(name)) for role in roles)


def find_columns(columns: Iterable[str], *roles: str) -> list[str]:
    """Return the `columns` whose names suggest any of `roles`, ordered by role."""
    names = list(columns)
    return list(dict.fromkeys(name for role in roles for name in names if has_role(name, role)))


def find_column(columns: Iterable[str], *roles: str) -> str | None:
    return next(iter(find_columns(columns, *roles)), None)
