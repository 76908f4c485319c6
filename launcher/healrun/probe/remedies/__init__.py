"""These hooks carry out the remedies that act inside a rank."""
