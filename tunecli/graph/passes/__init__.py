"""One rewrite of the graph a file. `graph/pipeline.py` lists them in order."""
