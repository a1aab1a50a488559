"""Programs that drive a server over HTTP."""
