"""Which checkpoints exist, which are good, and keeping them safe."""
