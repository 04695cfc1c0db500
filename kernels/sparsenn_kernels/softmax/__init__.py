"""Softmax and its backward: along rows, along an inner axis, and over the entries of CSR rows. All may run in place."""
