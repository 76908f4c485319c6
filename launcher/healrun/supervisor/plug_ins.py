"""Finds the policies: the user's own, then the built-in ones."""

from collections.abc import Callable
from importlib import metadata

from healrun_policies import Policy


def load_policies(warn: Callable[[str], None]) -> dict[str, Policy]:
    """In the order in which they are asked."""

    def order(entry: metadata.EntryPoint) -> tuple[bool, bool, str]:
        # The policy for bugs comes last: others may know a cure for what looks like one.
        return entry.module.startswith("healrun_policies."), entry.module.endswith(".builtin.bug"), entry.name

    policies = {}
    for entry in sorted(metadata.entry_points(group="healrun.policies"), key=order):
        try:
            policies[f"{entry.name} ({entry.module})"] = entry.load()
        except Exception as error:
            warn(f"the policy {entry.name} ({entry.module}) could not be loaded: {error!r}")
    return policies
