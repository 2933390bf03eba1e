"""Prints constraints.txt: the installed version of all that Forerun and its extras need, and of nothing else."""

from importlib.metadata import distribution

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def needed_by(root: str) -> set[str]:
    pending = [(root, extra) for extra in distribution(root).metadata.get_all("Provides-Extra", [])]
    seen = set()
    while pending:
        name, extra = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        for requirement in map(Requirement, distribution(name).requires or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(requirement.name), extra) for extra in {"", *requirement.extras}]
    return {name for name, _ in seen} - {root}


if __name__ == "__main__":
    print("# The versions that the tests ran with. `make constraints` rewrites this file.")
    for name in sorted(needed_by("forerun")):
        print(f"{name}=={distribution(name).version}")
