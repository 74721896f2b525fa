"""HTTP: one middleware around FastAPI's router, and routes that are thin over the pipeline."""
