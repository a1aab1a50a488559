"""What we need from the machine: its limits, a cache folder, safe writes and child processes."""
