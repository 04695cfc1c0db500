"""Plain float64 versions of every op, written from the manual and sharing no code with the library.

Each takes dense arrays. A backward takes `dy` and then the forward's arguments.
"""
