"""The TLS certificate that HTTP and gRPC share."""

import ssl
from pathlib import Path

from ltserve.spec.errors import LtserveError


class Certificate:
    def __init__(self, chain: Path, key: Path | None) -> None:
        """Check that the pair loads. If `key` is None, the private key is read from the `chain` file."""
        self.chain, self.key = chain, key or chain
        try:
            # An empty password makes an encrypted key fail instead of prompting.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, self.key, password="")
        except OSError as error:
            raise LtserveError(
                f"cannot use the certificate {chain} with the key {self.key}: {error}; "
                "--ssl-certfile and --ssl-keyfile take a matching pair in PEM, without a password"
            ) from None
