"""These functions find the cause of a failure in its evidence."""
