"""Discovering, loading and running policies and plugin losses."""

from armful.adapters.policies.lookup import find_loss, find_policy

__all__ = ["find_loss", "find_policy"]
