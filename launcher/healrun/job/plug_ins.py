"""Finds the policies: the user's own, then the built-in ones."""

from collections.abc import Callable, Mapping
from importlib import metadata

from healrun_policies import Policy

GROUP = "healrun.policies"


def load_policies(warn: Callable[[str], None]) -> dict[str, Policy]:
    """Return the policies in the order in which they are asked."""
    policies: dict[str, Policy] = {}
    for entry in sorted(metadata.entry_points(group=GROUP), key=lambda entry: (is_built_in(entry), entry.name)):
        try:
            loaded = entry.load()
            named = loaded if isinstance(loaded, Mapping) else {entry.name: loaded}
            policies.update((f"{name} ({entry.module})", policy) for name, policy in named.items())
        except Exception as error:
            warn(f"the policy {entry.name} ({entry.module}) could not be loaded: {error!r}")
    return policies


def has_plug_ins() -> bool:
    return not all(map(is_built_in, metadata.entry_points(group=GROUP)))


def is_built_in(entry: metadata.EntryPoint) -> bool:
    return entry.module.startswith("healrun_policies.")
