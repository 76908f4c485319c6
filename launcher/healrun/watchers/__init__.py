"""Watchers: they find the failures that no exit shows."""
