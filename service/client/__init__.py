"""The clients. Only `blocking` and `asynchronous` do input or output; they share the rest."""
