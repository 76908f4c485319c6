"""These functions turn a diagnosis into the plan of the next attempt."""
