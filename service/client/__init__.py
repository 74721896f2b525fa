"""The clients. What they share does no input or output: `calls` and `http`."""
