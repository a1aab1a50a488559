"""The limits on a request's body, in every protocol."""

MAX_BODY_BYTES = 8 << 20
MAX_IMAGE_BODY_BYTES = 32 << 20  # for inference on a server that reads images
MAX_TENSOR_BYTES = 64 << 20  # for a request to a tensor model
BODY_SECONDS = 60
