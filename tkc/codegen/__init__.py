"""From loop nests to the text of a module."""
