"""The host's GPUs: their health, their quarantine, and which of them a job uses."""
