"""Vision towers and their projectors. Each family's file builds one from the parts in `tower.py`."""
