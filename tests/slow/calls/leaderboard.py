"""Cases of the Berkeley Function Calling Leaderboard (Apache 2.0), scored by its own checker.

Both come from the `bfcl-eval` package, which is installed beside Forerun's caches.
"""

import json
import random
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import SimpleNamespace

from tests.support.cache import CACHE

_VERSION = "2026.3.23"
_FOLDER = CACHE / f"bfcl-eval-{_VERSION}"
CATEGORIES = ("simple_python", "multiple", "parallel", "irrelevance")


@cache
def _module(name):
    if not _FOLDER.exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", _FOLDER, f"bfcl-eval=={_VERSION}"]
        subprocess.run([sys.executable, "-m", *install], check=True)
    sys.path.append(str(_FOLDER))
    # Its table of models imports every vendor's client. The checker asks it only whether names lose their dots.
    table = defaultdict(lambda: SimpleNamespace(underscore_to_dot=True))
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=table)
    return import_module(f"bfcl_eval.{name}")


@dataclass(frozen=True)
class Case:
    category: str
    name: str
    messages: list
    functions: list
    truth: list

    @property
    def tools(self):
        named = (each | {"name": each["name"].replace(".", "_")} for each in self.functions)
        return [{"type": "function", "function": _with_json_types(each)} for each in named]

    def accepts(self, calls):
        """`calls` are names with their arguments."""
        if self.category == "irrelevance":
            return not calls
        check = _module("eval_checker.ast_eval.ast_checker")
        made = [{name: arguments} for name, arguments in calls]
        return check.ast_checker(self.functions, made, self.truth, check.Language.PYTHON, self.category, "")["valid"]


def sample(count):
    """The categories in turn, so that a smaller sample is the start of a larger one."""
    columns = [random.Random(0).sample(cases, len(cases)) for cases in map(_cases, CATEGORIES)]
    return [case for row in zip(*columns, strict=False) for case in row][:count]


def _cases(category):
    _module("constants.type_mappings")
    name = f"BFCL_v4_{category}.json"
    truths = {} if category == "irrelevance" else _rows(f"possible_answer/{name}")
    return [
        Case(category, key, row["question"][0], row["function"], truths.get(key, {}).get("ground_truth"))
        for key, row in _rows(name).items()
    ]


def _rows(name):
    return {row["id"]: row for row in map(json.loads, (_FOLDER / "bfcl_eval/data" / name).read_text().splitlines())}


def _with_json_types(value):
    """The cases name their types as Python does."""
    if not isinstance(value, dict):
        return value
    names = _module("constants.type_mappings").GORILLA_TO_OPENAPI
    return {
        key: names[each] if key == "type" and isinstance(each, str) else _with_json_types(each)
        for key, each in value.items()
    }
