"""What every node does at the leader's request."""
