"""Grammars: tried in a process that can be stopped, compiled on a thread, and then followed token by token."""
