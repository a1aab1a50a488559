"""Images before they reach a worker: decoding them, and resizing and tiling them as each model family does."""
