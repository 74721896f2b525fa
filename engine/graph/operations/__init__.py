"""The operations that a node can apply, one file for each family. See `Operation`."""
