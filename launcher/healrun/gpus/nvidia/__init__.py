"""What is particular to NVIDIA's GPUs."""
