"""The process that holds the weights and the KV pages, and runs steps. It keeps no request state."""
