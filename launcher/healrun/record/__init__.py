"""The journal, and everything that is drawn from it."""
