"""Regenerates the shipped costs for this CPU's vector width: the fit of `sparsenn calibrate`, on more trials.

To fit for AVX2 on a CPU that has AVX-512, also set OPENBLAS_CORETYPE=Haswell, or BLAS seems far faster than it will be.
"""

import sys

from sparsenn import get_num_threads
from sparsenn._planning import costs
from sparsenn._planning.profile import write_profile
from sparsenn._tools.calibrate import measure
from sparsenn._tools.fitting import fit_rates
from sparsenn_kernels.lang.target import vector_bytes

if __name__ == "__main__":
    costs.use({}, "the shipped defaults")
    races = measure(float(sys.argv[1]) if len(sys.argv) > 1 else 300, lambda share: None)
    write_profile(costs.SHIPPED / f"{vector_bytes()}.json", fit_rates(races, costs.rough_rates()), get_num_threads())
    print(f"fitted {len(races)} trials")
