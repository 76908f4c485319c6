"""A self-healing replacement for torchrun. Everything here touches the machine; healrun_policies decides."""
