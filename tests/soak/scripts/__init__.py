"""Seeded training scripts of many kinds, each run with one fault and compared with itself under torchrun."""
