"""Appends the name of each kernel that a process looks for in the cache to the file that KERNEL_LOG names.

Python imports this at start-up when its folder is on PYTHONPATH, so child processes are covered too.
"""

import os
import sys


def _note_kernel(event, arguments):
    if event == "open" and isinstance(arguments[0], str | os.PathLike) and str(arguments[0]).endswith(".nbc"):
        with open(os.environ["KERNEL_LOG"], "a") as log:
            log.write(f"{os.path.basename(arguments[0])}\n")


sys.addaudithook(_note_kernel)
