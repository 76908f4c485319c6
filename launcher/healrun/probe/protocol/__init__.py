"""What the probe and the supervisor must agree on. Importing any of it changes nothing."""
