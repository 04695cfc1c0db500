"""Scaled dot-product attention: tiles for the dense path, and single rows for the sparse one."""
