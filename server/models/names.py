"""Model names, and which of a repository's GGUF files a name means."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from urllib.parse import unquote

from server.models.errors import ModelError

# With no quant in the name, llama-server takes the first of these that a repository has.
PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")

# The kinds of draft head that a file's name can give, in llama-server's order of preference.
HEADS = ("mtp", "dspark", "dflash", "eagle3")

# Whether a file's name makes it a head of a kind.
HeadRule = Callable[[str, str], bool]

MAIN = "main"

# An address does not mark where a branch's name ends, so only the hub's own refs may hold a plain slash.
_REVISION = r"(?:refs/(?:pr|convert)/)?\w[\w.%+-]*"
_NAME = re.compile(
    rf"""(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|(?P<uri>hf://(?:models/)?))?
        (?P<repo>\w[\w.-]*/\w[\w.-]*)
        (?: /(?:blob|resolve)/(?P<file_revision>{_REVISION})/(?P<file>[^?]+)
          | /tree/(?P<tree_revision>{_REVISION})/?
          | (?:@(?P<revision>{_REVISION}))? (?: :(?P<quant>\w[\w.-]*) | / | (?(uri)/(?P<uri_file>[^?]+)) )
        )(?:\?.*)?""",
    re.VERBOSE | re.ASCII,
)
_SPLIT = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# Files that sit beside a model and cannot run alone, apart from heads: projectors and importance matrices.
_COMPANION = re.compile(r"(?i:mmproj)|imatrix(?!-)")
_BITS = re.compile(r"(?<![a-z\d])(?:[it]?q|b?f|[a-z]*fp)(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class ModelName:
    repo: str
    quant: str | None = None
    file: str | None = None
    # A branch, a tag or a commit.
    revision: str = MAIN
    # With these kinds of head, the name means the model's head of the first kind that the repository has.
    heads: tuple[str, ...] = ()
    # Whether the model itself will do where there is no such head.
    or_model: bool = True

    @classmethod
    def parse(cls, text: str, file: str | None = None) -> "ModelName":
        """Also takes the address of a repository's page or of one of its files, as copied from a browser."""
        match = _NAME.fullmatch(text.strip().strip("'\""))
        parts = {part: unquote(found) for part, found in match.groupdict().items() if found} if match else {}
        revision = parts.get("revision") or parts.get("file_revision") or parts.get("tree_revision") or MAIN
        if not match or ".." in match["repo"] or "--" in match["repo"] or ".." in revision:
            raise ModelError(f"{text!r} is not a model name. Write OWNER/REPO or OWNER/REPO:QUANT; -m takes a path.")
        quant = parts.get("quant", "latest").upper()
        file = file or parts.get("file") or parts.get("uri_file")
        return cls(match["repo"], None if quant == "LATEST" else quant, file, revision)

    def is_first_choice(self, file: str) -> bool:
        """Whether `file`, chosen among some of a repository's files, would also be chosen among them all."""
        if self.heads:
            return is_head(file, self.heads[0]) and (not self.quant or _has_quant(file, self.quant))
        return bool(self.file or self.quant) or _has_quant(file, PREFERRED_QUANTS[0])

    def __str__(self) -> str:
        source = self.repo if self.revision == MAIN else f"{self.repo}@{self.revision}"
        if self.file:
            return f"{source}/{self.file}"
        return f"{source}:{self.quant}" if self.quant else source


def parts_of(file: str) -> list[str]:
    """Every part of a split GGUF in order, given any one of them. A whole file is its own only part."""
    split = _SPLIT.fullmatch(file)
    if not split or not int(split["count"]):
        return [file]
    stem, count, suffix = split.group("stem", "count", "suffix")
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def stem_of(file: str) -> str:
    """Its name with no folder, part number or suffix."""
    path = PurePosixPath(file)
    return split["stem"] if (split := _SPLIT.fullmatch(path.name)) else path.stem


def is_head(file: str, kind: str) -> bool:
    """`Model-MTP-Q8_0.gguf` is a model with its head inside, so capitals count only at the start or as a folder."""
    path = PurePosixPath(file)
    return f"{kind}-" in path.name or path.name.lower().startswith(f"{kind}-") or path.parent.name.lower() == kind


def starts_as_head(file: str, kind: str) -> bool:
    """The stricter rule, where nobody has asked for a head: `qwen-mtp-q4.gguf` may be a whole model."""
    return PurePosixPath(file).name.lower().startswith(f"{kind}-")


def heads_named(spec_types: Collection[str]) -> tuple[str, ...]:
    """The kinds of head that `--spec-type` asks for."""
    return tuple(kind for kind in HEADS if any(name.startswith(f"draft-{kind}") for name in spec_types))


def heads_usable(spec_types: Collection[str]) -> tuple[str, ...]:
    return heads_named(spec_types) or (HEADS if "auto" in spec_types else ())


def models_among(files: Collection[str], rule: HeadRule = is_head) -> list[str]:
    """The first part of each GGUF model that is whole."""
    return [
        file
        for file in _whole_ggufs(files)
        if not _COMPANION.search(PurePosixPath(file).name) and not any(rule(file, kind) for kind in HEADS)
    ]


def choose(files: Collection[str], name: ModelName) -> list[str]:
    """The parts of the model or the head that `name` means, or none."""
    model = _choose_model(files, name)
    for kind in name.heads:
        if head := choose_head(files, kind, model[0] if model else name.file or "", name.quant):
            return parts_of(head)
    return model if name.or_model else []


def names_of(file: str, source: ModelName, files: Collection[str]) -> tuple[str, str]:
    """The fewest words at the end of the file's name that choose it; in the first name, with the UD before them."""
    stem = stem_of(file).upper()
    for start in reversed([0, *(match.end() for match in re.finditer("[-.]", stem))]):
        short = replace(source, quant=stem[start:])
        if re.fullmatch(r"\w[\w.-]*", stem[start:], re.ASCII) and choose(files, short)[:1] == [file]:
            full = replace(source, quant=f"UD-{short.quant}") if stem[:start].endswith("-UD-") else short
            return str(full), str(short)
    return (f"hf://{replace(source, file=file)}",) * 2


def choose_head(
    files: Collection[str], kind: str, model: str, quant: str | None = None, rule: HeadRule = is_head
) -> str | None:
    heads = [file for file in _whole_ggufs(files) if rule(file, kind)]
    return min(heads, key=lambda head: _distance(head, model, quant), default=None)


def choose_own_head(files: Collection[str], model: str, quant: str | None) -> str | None:
    """The one that comes with a model unasked."""
    return choose_head(files, "mtp", model, quant, starts_as_head)


def choose_projector(files: Collection[str], model: str) -> str | None:
    """The one that lies nearest to the model, and then has the nearest quant."""
    projectors = [file for file in _whole_ggufs(files) if "mmproj" in PurePosixPath(file).name.lower()]
    # Few CPUs and older cards compute in BF16.
    return min(projectors, key=lambda file: (_distance(file, model, None), _has_quant(file, "BF16")), default=None)


def _choose_model(files: Collection[str], name: ModelName) -> list[str]:
    if name.file:
        parts = parts_of(name.file)
        return parts if all(part in files for part in parts) else []
    candidates = models_among(files)
    for quant in (name.quant,) if name.quant else PREFERRED_QUANTS:
        if matches := [file for file in candidates if _has_quant(file, quant)]:
            # The shortest name is the plain one: Q4_K_M before UD-Q4_K_M.
            return parts_of(min(matches, key=len))
    return parts_of(candidates[0]) if candidates and not name.quant else []


def _distance(head: str, model: str, quant: str | None) -> tuple[int, bool, int]:
    """Heads come in fewer quants than their models. The nearest folder counts first, then the nearest quant."""
    folders, folder = PurePosixPath(model).parents, PurePosixPath(head).parent
    steps = folders.index(folder) if folder in folders else len(folders)
    return steps, not (quant and _has_quant(head, quant)), abs(_bits(head) - _bits(quant or model))


def _bits(name: str) -> int:
    return int(found[-1]) if (found := _BITS.findall(name)) else 0


def _whole_ggufs(files: Collection[str]) -> list[str]:
    ggufs = (parts_of(file) for file in files if file.lower().endswith(".gguf"))
    return sorted({parts[0] for parts in ggufs if all(part in files for part in parts)})


def _has_quant(file: str, quant: str) -> bool:
    # A whole word, so that F16 is not found in BF16, nor Q4_0 in Q4_0_8_8.
    return re.search(rf"(?:^|[-./_]){re.escape(quant)}[-./]", file, re.IGNORECASE) is not None
