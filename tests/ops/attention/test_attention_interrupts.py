"""Ctrl-C in calls whose inputs take no memory, and that would run for hours."""

import sys

import pytest

from support import python


@pytest.mark.skipif(sys.platform == "win32", reason="it sends itself SIGINT")
def test_ctrl_c_stops_one_long_row():
    """Counting CPU seconds keeps a busy machine from failing the test."""
    output = python("""
        import os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt():
            global sent
            sent = time.process_time()
            os.kill(os.getpid(), signal.SIGINT)
        row = np.ones(32, np.float32)
        for path, queries, mask in [("dense", 1, None), ("dense", 64, True), ("sparse", 1, True), ("sparse", 1, None)]:
            def attend(keys):
                k = np.broadcast_to(row, (keys, 32))
                sparsenn.scaled_dot_product_attention(np.tile(row, (queries, 1)), k, k, mask, path=path)
            attend(100_000)
            threading.Timer(0.2, interrupt).start()
            try:
                attend(10**12)
            except KeyboardInterrupt:
                print(time.process_time() - sent < 1)
    """)
    assert output.split() == ["True"] * 4
