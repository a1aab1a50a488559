"""A training step: the model's own modules run eagerly, with losses, gradients and optimizers."""
