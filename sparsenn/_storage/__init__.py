"""Operands and results: the gate that checks them, and conversions between dense and CSR."""
