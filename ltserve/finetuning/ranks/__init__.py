"""The ranks of a job that outgrows one worker. They need no package, and serve nothing."""
