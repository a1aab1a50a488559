"""The process that turns a model into a package: export, AOTInductor, the weights, and a check of the result."""
