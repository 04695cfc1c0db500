"""Regenerates the shipped costs with the fit that `sparsenn calibrate` uses, on more trials and with no prior."""

import sys

from sparsenn import _costs, get_num_threads
from sparsenn._tools.calibrate import measure
from sparsenn._tools.fitting import fit_rates

if __name__ == "__main__":
    pairs = measure(float(sys.argv[1]) if len(sys.argv) > 1 else 300, lambda share: None)
    _costs.write_profile(_costs.SHIPPED, fit_rates(pairs, {}), get_num_threads())
    print(f"fitted {len(pairs)} trials")
