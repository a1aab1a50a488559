"""The worker's trainer: the model's own modules, run eagerly on the weights that serve."""
