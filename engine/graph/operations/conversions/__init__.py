"""Between real numbers and integers, and among types."""
