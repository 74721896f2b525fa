"""Text models: how faithful they are, and how fast."""
