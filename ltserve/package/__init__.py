"""The `.pt2` file, and the sources that one is made from. `docs/package.md` describes the format."""
