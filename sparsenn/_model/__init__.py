"""The model runtime: a typed graph without writes, the passes over it, and the programs that it becomes.

    front end -> Graph -> passes -> schedule -> (for each set of sizes) Program -> replay

It knows neither PyTorch nor ONNX. A front end builds a `graph.Graph` from the records in `ops`, and runs it with
`model.Model`.
"""
