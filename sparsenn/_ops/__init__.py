"""One module or package per op family. Each checks its arguments and declares its paths."""
