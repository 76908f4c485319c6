"""The loop, the rank processes and their output."""
