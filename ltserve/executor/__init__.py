"""The processes that run a model: starting them, watching them and replacing them."""
