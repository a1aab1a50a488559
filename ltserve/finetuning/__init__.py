"""A fine-tuning job as the front process runs it, for a server and for `lt-tune` alike."""
