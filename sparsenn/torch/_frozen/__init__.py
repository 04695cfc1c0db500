"""A frozen model: a copy whose weights can be packed, and whose calls go through Dynamo to `_graph`."""
