"""One certificate for both protocols."""

import ssl
from pathlib import Path

from ltserve.spec.errors import LtserveError


class Certificate:
    def __init__(self, chain: Path, key: Path | None) -> None:
        """Without `key`, the chain's file holds it too."""
        self.chain, self.key = chain, key or chain
        try:
            # With a password given, an encrypted key fails where it would otherwise prompt.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, self.key, password="")
        except OSError as error:
            raise LtserveError(
                f"cannot use the certificate {chain} with the key {self.key}: {error}; "
                "--ssl-certfile and --ssl-keyfile take a matching pair in PEM, without a password"
            ) from None
