"""The `.pt2` file, and the sources that one is made from. `docs/reference/package.md` describes the format."""
