"""The checks: what each verifies, its properties and cases, and its general advice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from armful.adapters.checks import case_generators as cases
from armful.adapters.checks import fleet_properties as fleet
from armful.adapters.checks import properties
from armful.adapters.checks.case import Case
from armful.adapters.checks.state_file import has_required_migration, verify_migration
from armful.adapters.checks.subject import Property, Subject
from armful.adapters.checks.subprocess_determinism import verify_subprocess_determinism
from armful.engine.core.policy import BasePolicy

CaseGenerator = Callable[[Subject], Iterator[Case]]


@dataclass(frozen=True)
class CheckDefinition:
    description: str
    properties: list[tuple[Property, CaseGenerator]]
    fix: str
    prerequisites: tuple[str, ...] = ("valid",)
    """If one of these checks fails, this one would report the same fault with the wrong advice."""
    get_skip_reason: Callable[[Subject], str] = lambda subject: ""


def _skip_staged(subject: Subject) -> str:
    return "" if subject.policy.kind == "hosting" else "it applies only to hosting policies"


def _skip_non_learning(subject: Subject) -> str:
    return "" if subject.policy.learns else "it does not learn, by design"


def _skip_without_fleet_statistics(subject: Subject) -> str:
    is_inherited = subject.policy.get_fleet_statistics is BasePolicy.get_fleet_statistics
    return "it defines no get_fleet_statistics" if is_inherited else ""


def _skip_without_state_files(subject: Subject) -> str:
    has_input = subject.state_files or not has_required_migration(subject.policy)
    return "" if has_input else "no state from an earlier version was given (--load-state)"


def _generate_arm_order_cases(subject: Subject) -> Iterator[Case]:
    # A staged problem sorts its actions, so their order is the same on every device.
    return iter(()) if _skip_staged(subject) else cases.generate_single_case(subject)


# In execution order: a check's cases may combine the conditions of the earlier checks.
CHECK_DEFINITIONS = {
    "valid": CheckDefinition(
        "every decision is valid",
        [(properties.verify_valid_decisions, cases.generate_boundary_cases)],
        "Take sizes and costs from self.problem: a capacity may be 1, a cost 0 and the horizon "
        "None. Declare the policy's requirements, as in needs = Needs(capacity=2), or raise "
        "ArmfulError in start().",
    ),
    "learns": CheckDefinition(
        "it finds a clearly best arm",
        [(properties.verify_learning, cases.generate_learning_cases)],
        "These are losses, so lower is better, and they must not be rounded. Explore every "
        "choice, and attribute each loss to the arm or action that the observation names. If the "
        "policy ignores losses by design, set learns = False.",
        get_skip_reason=_skip_non_learning,
    ),
    "untidy": CheckDefinition(
        "it tolerates late and missing labels",
        [(properties.verify_learning, cases.generate_irregular_label_cases)],
        "Use observation.decision, not the latest decision. Its note is None if the policy did "
        "not make it. observation.losses may have no rows, or some NaN: use np.nansum, and count "
        "with np.isfinite. explain() may be called before decide().",
        ("valid", "learns"),
    ),
    "adapts": CheckDefinition(
        "it continues after a config change, and explores a new arm",
        [(properties.verify_learning, cases.generate_config_change_cases)],
        "In adapt(change), reindex each array with change.carry(values, fill), and choose a fill "
        "that gets a new arm explored. Or define no adapt, and the policy restarts.",
        ("valid", "learns"),
    ),
    "late": CheckDefinition(
        "it accepts labels of closed leases, also across a config change",
        [(properties.verify_valid_decisions, cases.generate_late_label_cases)],
        "A lease can have labels after its final observation. They have no note, and use the "
        "current arm indices. Their decision may have fewer arms than it had, or more than the "
        "current capacity.",
        ("valid", "untidy", "adapts"),
    ),
    "memory": CheckDefinition(
        "it respects memory budgets, and works with default and fallback arms",
        [(properties.verify_learning, cases.generate_memory_cases)],
        "Any problem.capacity arms fit in memory. To host more, up to problem.max_capacity, pass "
        "them in order of preference to problem.select_feasible_arms. The fallback arm's size and "
        "switch cost are 0.",
        ("valid", "learns"),
        _skip_staged,
    ),
    "contexts": CheckDefinition(
        "it learns with contexts, and any rule per context serves that context's best arm",
        [
            (properties.verify_learning, cases.generate_context_cases),
            (properties.verify_context_learning, cases.generate_context_shift_cases),
        ],
        "Key the state by observation.context_names[index], since the indices differ between "
        'observations. The name "" means no context: its rule is serve, and it is not a key of '
        "serve_by_context.",
        ("valid", "learns", "adapts"),
        _skip_staged,
    ),
    "fleet": CheckDefinition(
        "its fleet statistics are additive and bounded, and its own data prevails",
        [
            (fleet.verify_zero_initial_statistics, cases.generate_single_case),
            (fleet.verify_independence_from_arm_order, _generate_arm_order_cases),
            (fleet.verify_independence_from_fleet, cases.generate_peer_cases),
            (properties.verify_learning, cases.generate_fleet_learning_cases),
            (fleet.verify_bounded_statistics, cases.generate_long_fleet_cases),
        ],
        "now.fleet may be None, lack any key, or have zeros for an arm that no other device has. "
        "Limit the weight of its totals, so that a device that differs can follow its own data.",
        ("valid", "learns", "untidy", "adapts"),
        _skip_without_fleet_statistics,
    ),
    "repeats": CheckDefinition(
        "the same seed gives the same decisions",
        [
            (properties.verify_determinism, cases.generate_typical_cases),
            (verify_subprocess_determinism, cases.generate_subprocess_cases),
        ],
        "Draw only from self.rng, and seed any other generator from it. Keep no state in the class "
        "or the module, read no clock, and sort a set of strings before iterating over it.",
    ),
    "restores": CheckDefinition(
        "saving and restoring its state changes no decision",
        [(properties.verify_restoration, cases.generate_restoration_cases)],
        "Keep all state on self, and change none of it in explain(), caveat() or "
        "get_fleet_statistics(). Put a copy in a decision's note, never an object that changes "
        "later. Sort a set before iterating over it.",
        ("valid", "repeats"),
    ),
    "migrates": CheckDefinition(
        "the state of earlier versions opens with what it had learned",
        [(verify_migration, cases.generate_single_case)],
        "When the state changes shape, increment state_version and convert the old attributes in "
        "migrate_state(version, attributes), and old notes in migrate_note(version, note). Give a "
        'renamed class its old name with @stored_as("module:Class").',
        ("valid", "restores"),
        _skip_without_state_files,
    ),
    "finite": CheckDefinition(
        "extreme losses and long runs cause no NaN or overflow",
        [(properties.verify_finite_state, cases.generate_extreme_loss_cases)],
        "Keep weights as logarithms, and subtract their maximum before exp. Guard each division "
        "by a count, a probability or a variance that can be 0.",
    ),
    "bounded": CheckDefinition(
        "its state stops growing",
        [(properties.verify_bounded_state, cases.generate_long_cases)],
        "The whole state is stored at every live decision. Keep sums and counts, or a "
        "deque(maxlen=...), and delete a lease's data once observation.final is true.",
    ),
}
