"""Names with history: promoted, tried as a canary and rolled back, on every replica that shares their folder."""
