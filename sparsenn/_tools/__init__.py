"""What is built on the public ops: density, compare, vjp and calibrate."""
