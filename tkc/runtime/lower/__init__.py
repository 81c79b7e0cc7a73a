"""From a tiled nest of the graph IR to a routine of the loop IR."""
