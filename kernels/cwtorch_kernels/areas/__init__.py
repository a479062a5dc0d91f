"""The connected areas of a mask."""
