"""These hooks look for training that has gone wrong without an error."""
