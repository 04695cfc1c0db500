"""How long a helper watches the board."""

import threading

from sparsenn_kernels.runtime import board


def test_a_helper_stays_until_the_job_on_the_board_is_over():
    cells = board.new_board()
    cells[board._OWNER] = 1
    helper = threading.Thread(target=board.watch.callable(), args=(cells.ctypes.data, 0, 1), daemon=True)
    helper.start()
    helper.join(0.2)
    has_stayed = helper.is_alive()
    cells[board._OWNER] = 0
    helper.join()
    assert has_stayed
