"""Models in a form of our own, which knows no file format.

An importer fills a `Graph` (graph.py) with nodes, each of which applies one of operations/. `Model`
(model.py) runs passes/ over it, and lowering.py turns it into steps for inputs of given shapes.
"""
