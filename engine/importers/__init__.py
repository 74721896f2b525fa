"""Each importer makes a graph from one format of model. formats.py lists them."""
