"""What the leader decides: the job's loop, its nodes, its requeues and its end."""
