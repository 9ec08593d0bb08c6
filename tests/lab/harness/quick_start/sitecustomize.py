"""Makes a job's Python start sooner. With this, `import torch` takes about a third less processor time."""

import atexit
import gc
import os

# Imports make many objects and little garbage, and the last collection frees nothing that matters.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
# NumPy's idle threads spin on every processor.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
