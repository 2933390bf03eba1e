import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from server.models import pull
from tests.support.cache import CACHE
from tests.support.isolation import restart_inside

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKAGES = ("lm-eval[api]==0.4.13", "transformers==5.27.1")


def pytest_runtestloop(session):
    restart_inside(session, Path(__file__).parent, download)


def download(_):
    # The harness and all that it needs stay out of Forerun's own environment.
    python = CACHE / "scoring-venv" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
    return {
        "SCORING_PYTHON": str(python),
        "SCORING_MODEL": str(pull(f"{REPOSITORY}:Q8_0")),
        "SCORING_TOKENIZER": snapshot_download(REPOSITORY, allow_patterns=["config.json", "tokenizer*.json"]),
    }
