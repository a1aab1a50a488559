"""The data folder: its database, its records and its files."""
