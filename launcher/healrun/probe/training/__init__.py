"""These hooks follow the training: its steps, batches, collectives and devices."""
