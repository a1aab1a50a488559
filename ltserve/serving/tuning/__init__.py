"""What a server keeps and trains: uploaded files, fine-tuning jobs, and adapters by name."""
