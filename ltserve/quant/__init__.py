"""Number formats for weights: what each stores, how values are rounded, and how other tools' checkpoints map on."""
