"""The built-in policies, registered through the same hook as third-party ones."""

from typing import Any

from armful.engine.ports.hooks import hookimpl


@hookimpl
def armful_policies() -> dict[str, Any]:
    """Return the built-in policy classes by name."""
    from armful.plugins.auto.policy import Auto
    from armful.plugins.baselines.epsilon_greedy import EpsilonGreedy
    from armful.plugins.baselines.fixed import Fixed
    from armful.plugins.baselines.thompson import Thompson
    from armful.plugins.baselines.tsallis_switch import TsallisSwitch
    from armful.plugins.baselines.ucb import Ucb
    from armful.plugins.episodic.exp3 import Exp3
    from armful.plugins.episodic.rocf import Rocf
    from armful.plugins.episodic.row import Row
    from armful.plugins.fal.policy import Fal
    from armful.plugins.lookahead.policy import Lookahead

    return {
        "auto": Auto,
        "epsilon-greedy": EpsilonGreedy,
        "exp3": Exp3,
        "fal": Fal,
        "fixed": Fixed,
        "lookahead": Lookahead,
        "rocf": Rocf,
        "row": Row,
        "thompson": Thompson,
        "tsallis-switch": TsallisSwitch,
        "ucb": Ucb,
    }
