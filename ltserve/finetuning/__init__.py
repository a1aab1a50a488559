"""How a fine-tuning job proceeds, in a server and in `lt-tune` alike."""
