"""Each pass rewrites a graph in place. model.py runs them in order."""
