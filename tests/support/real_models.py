"""Real models that the slow suites share."""

import os

# The smallest one within reach that was trained to think and to call tools.
THINKER = "HuggingFaceTB/SmolLM3-3B:Q4_0"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
SEER = "HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
