"""These hooks follow saves and loads, and keep the script from losing a checkpoint."""
