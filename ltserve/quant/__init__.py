"""Number formats for weights: what each stores, how values are rounded to it, and how others' checkpoints map on."""
