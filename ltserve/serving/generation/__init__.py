"""What a request to a model means, whichever protocol brought it."""
