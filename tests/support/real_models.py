"""Real models that the slow suites share."""

import os

# The smallest one within reach that was trained to think and to call tools.
THINKER = "HuggingFaceTB/SmolLM3-3B:Q4_0"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
