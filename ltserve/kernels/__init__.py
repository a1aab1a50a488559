"""The fused ops: `ops` is how layers call them, `reference` defines them, and `cpu/` and `triton/` run them."""
