"""Every Python process that a test starts imports this, Ray's and MLflow's too.

Collecting garbage would take a quarter of the time in which such a process imports its libraries and exits.
"""

import atexit
import gc

gc.set_threshold(2_000_000)
atexit.register(gc.freeze)
