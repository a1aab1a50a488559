"""Everything that a server stores for its first language model, with its backups and its deletion."""
