"""The processes of a distributed job. They need no package, and serve nothing."""
