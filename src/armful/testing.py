"""The checks of `armful check`, for a plugin's own tests."""

from armful.adapters.checks.api import CHECKS, assert_passes, check, save_state
from armful.adapters.checks.results import CheckResult, Report

__all__ = ["CHECKS", "CheckResult", "Report", "assert_passes", "check", "save_state"]
