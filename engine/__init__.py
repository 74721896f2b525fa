"""What to compute, where and when. Nothing here knows of HTTP."""
