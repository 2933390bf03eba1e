"""Reduces a JSON schema to what a grammar can express, and says what had to go."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from speculative.errors import GrammarError
from speculative.grammar import find_fault

Node = dict[str, Any]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
# Keywords that hold no schema, by the type that they are about. Whether one can be expressed depends on its value.
_BOUNDS = {
    **dict.fromkeys(("pattern", "format", "minLength", "maxLength"), "string"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
    **dict.fromkeys(("minItems", "maxItems"), "array"),
    **dict.fromkeys(("minProperties", "maxProperties"), "object"),
}
_INEXPRESSIBLE = frozenset(
    {"not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedProperties", "unevaluatedItems"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef"}
)
_COMBINING = frozenset({"allOf", "anyOf", "oneOf", "$ref"})
# llguidance unrolls counted items, and follows references by recursion on a stack that it does not guard.
_MAX_COUNTED_ITEMS = 1000
_MAX_DEPTH_THROUGH_REFERENCES = 200


@dataclass(frozen=True)
class Schema:
    root: Node
    # What the `$ref`s point to, by name.
    definitions: Mapping[str, Node]
    # Keywords that are no longer enforced.
    loosened: frozenset[str] = frozenset()
    # What is wrong with the original, as opposed to inexpressible. Those parts allow anything.
    faults: tuple[str, ...] = ()

    def target(self, node: Node) -> Node:
        return self.definitions[_definition_name(node)]

    def standalone(self, node: Node) -> Node:
        """The node with the definitions that it needs."""
        needed: dict[str, Node] = {}
        waiting = [node]
        while waiting:
            current = waiting.pop()
            if "$ref" in current and _definition_name(current) not in needed:
                needed[_definition_name(current)] = self.target(current)
                waiting.append(self.target(current))
            waiting += _children(current)
        return {**node, "$defs": needed} if needed else node

    def alternatives(self, node: Node) -> list[Node]:
        """What a node allows, as nodes of one type each, with no reference or choice at their top."""
        found: list[Node] = []
        followed: set[int] = set()
        waiting = [node]
        while waiting:
            current = waiting.pop()
            branches = [self.target(current)] if "$ref" in current else current.get("anyOf")
            if not branches:
                branches = [_merged(map(self._resolved, current["allOf"]))] if "allOf" in current else []
            if not branches:
                found += [{**current, "type": kind} for kind in _types(current)]
                continue
            key = id(branches[0] if "$ref" in current else current.get("anyOf") or current["allOf"])
            if key not in followed:
                followed.add(key)
                shared = {keyword: value for keyword, value in current.items() if keyword not in _COMBINING}
                waiting += [_merged((shared, branch)) for branch in reversed(branches)]
        return found or [{"type": kind} for kind in TYPES]

    def arguments(self) -> Node:
        """The root as one object. For a choice of objects it has the properties of all, and what each requires."""
        objects = [node for node in self.alternatives(self.root) if node["type"] == "object"] or [{}]
        required = [key for key in objects[0].get("required", ()) if all(key in o.get("required", ()) for o in objects)]
        properties = {}
        for key in dict.fromkeys(key for node in objects for key in node.get("properties", ())):
            choices = [node["properties"][key] for node in objects if key in node.get("properties", ())]
            properties[key] = choices[0] if len(choices) == 1 else {"anyOf": choices}
        return {**objects[0], "properties": properties, "required": required}

    def _resolved(self, node: Node) -> Node:
        return self.target(node) if "$ref" in node else node


def reduce_schema(original: Mapping[str, Any], *, types_only: bool = False) -> Schema:
    """`types_only` keeps just the names and types of the top properties, for a schema that fails as a whole."""
    reducer = _Reducer(original)
    schema = Schema(reducer.node(original, 0), reducer.definitions, frozenset(reducer.loosened), tuple(reducer.faults))
    if not types_only:
        return schema
    arguments = schema.arguments()
    properties = {
        key: {"type": list(dict.fromkeys(option["type"] for option in schema.alternatives(node)))}
        for key, node in arguments["properties"].items()
    }
    required = [key for key in arguments["required"] if key in properties]
    root = {"properties": properties, "required": required, "additionalProperties": False} if properties else {}
    return Schema({"type": "object", **root}, {}, frozenset({"everything but names and types"}))


def check_depth(value: Any, limit: int) -> None:
    level = [value]
    for _ in range(limit):
        children = (item.values() if isinstance(item, dict | Mapping) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, dict | list | tuple)]
        if not level:
            return
    raise GrammarError(f"it is nested over {limit} deep (see --max-schema-depth)")


def type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def listed_values(node: Node) -> list[Any] | None:
    """The values of the node's own type that its `enum` allows, if it has one."""
    values = node.get("enum")
    kinds = ("number", "integer") if node.get("type") == "number" else (node.get("type"),)
    return None if values is None else [value for value in values if type_of(value) in kinds]


def members(node: Node) -> Iterator[tuple[str, Node, bool]]:
    """An object's keys, each with its schema and whether it is required."""
    properties, required = node.get("properties", {}), dict.fromkeys(node.get("required", ()))
    return ((key, properties.get(key, {}), key in required) for key in {**properties, **required})


def extra_member(node: Node) -> Node | None:
    """The schema of keys that an object does not name, if it allows any."""
    extra = {} if "patternProperties" in node else node.get("additionalProperties", not node.get("properties"))
    return extra if isinstance(extra, dict) else {} if extra else None


class _Reducer:
    def __init__(self, document: Mapping[str, Any]) -> None:
        self._document = document
        self._names: dict[tuple[str, bool], str] = {}
        self.definitions: dict[str, Node] = {}
        self.loosened: set[str] = set()
        self.faults: list[str] = []

    def node(self, given: Any, depth: int, *, partial: bool = False) -> Node:
        """A `partial` node is only a part of what describes its value, so it must not forbid other properties."""
        if not isinstance(given, Mapping):
            if given is False:
                self.loosened.add("false")
            elif given is not True:
                self.faults.append("a schema must be an object")
            return {}
        if depth > _MAX_DEPTH_THROUGH_REFERENCES:
            self.loosened.add("$ref")
            return {}
        self.loosened.update(keyword for keyword in _INEXPRESSIBLE & given.keys() if given[keyword] is not False)
        node = self._values(given) | self._array(given, depth + 1) | self._object(given, depth + 1)
        combined = self._combined(given, depth + 1, partial=partial or "properties" in node)
        # JSON Schema allows unnamed properties by default, but a model that may invent keys does, and never ends.
        closable = node.get("properties") and set(node.get("required", ())) <= node["properties"].keys()
        if closable and not (partial or combined or {"patternProperties", "minProperties"} & node.keys()):
            node.setdefault("additionalProperties", False)
        node |= combined
        return {"anyOf": [node, {"type": "null"}]} if given.get("nullable") is True else node

    def _values(self, given: Mapping[str, Any]) -> Node:
        node: Node = {}
        if "type" in given:
            kinds = given["type"] if isinstance(given["type"], list) else [given["type"]]
            if kinds and all(kind in TYPES for kind in kinds):
                node["type"] = given["type"]
            else:
                self.faults.append(f"`type` must be one of {', '.join(TYPES)}")
        values = [given["const"]] if "const" in given else self._typed(given, "enum", list)
        try:
            node |= {"enum": json.loads(json.dumps(values, allow_nan=False))} if values else {}
        except ValueError:
            self.faults.append("`enum` and `const` must hold finite numbers")
        for keyword in given:
            if keyword in _BOUNDS and _expressible(keyword, json.dumps(given[keyword])):
                node[keyword] = given[keyword]
            elif keyword in _BOUNDS:
                self.loosened.add(keyword)
        return node

    def _array(self, given: Mapping[str, Any], depth: int) -> Node:
        first, rest = self._typed(given, "prefixItems", list), given.get("items")
        if isinstance(rest, list):
            first, rest = rest, given.get("additionalItems")
        node: Node = {"prefixItems": [self.node(item, depth) for item in first]} if first else {}
        return node if rest is None else node | {"items": rest is not False and self.node(rest, depth)}

    def _object(self, given: Mapping[str, Any], depth: int) -> Node:
        node: Node = {}
        for keyword in ("properties", "patternProperties"):
            if (children := self._typed(given, keyword, dict)) is not None:
                node[keyword] = {key: self.node(child, depth) for key, child in children.items() if child is not False}
        if isinstance(given.get("required"), list):
            node["required"] = [key for key in given["required"] if isinstance(key, str)]
        if (extra := given.get("additionalProperties")) is not None:
            node["additionalProperties"] = extra is not False and self.node(extra, depth)
        return node

    def _combined(self, given: Mapping[str, Any], depth: int, *, partial: bool) -> Node:
        node: Node = {}
        for keyword in ("allOf", "oneOf", "anyOf"):
            if branches := self._typed(given, keyword, list):
                is_part = partial or (keyword == "allOf" and len(branches) > 1)
                reduced = [self.node(branch, depth, partial=is_part) for branch in branches]
                node["allOf" if keyword == "allOf" else "anyOf"] = reduced
                if keyword == "oneOf":
                    self.loosened.add("oneOf (as anyOf)")
        if reference := self._typed(given, "$ref", str):
            node |= self._reference(reference, depth, partial=partial)
        return node

    def _reference(self, reference: str, depth: int, *, partial: bool) -> Node:
        if reference != "#" and not reference.startswith("#/"):
            # Another document is never fetched.
            self.loosened.add("$ref")
            return {}
        if (reference, partial) not in self._names:
            target: Any = self._document
            try:
                for step in unquote(reference).split("/")[1:]:
                    target = target[
                        int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
                    ]
            except (LookupError, TypeError, ValueError):
                self.faults.append("a `$ref` points to nothing")
                return {}
            name = self._names[reference, partial] = f"d{len(self._names)}"
            self.definitions[name] = self.node(target, depth, partial=partial)
        return {"$ref": f"#/$defs/{self._names[reference, partial]}"}

    def _typed(self, given: Mapping[str, Any], keyword: str, kind: type) -> Any:
        value = given.get(keyword)
        if value is None or isinstance(value, kind):
            return value
        self.faults.append(f"`{keyword}` has the wrong type")
        return None


@lru_cache(maxsize=1024)
def _expressible(keyword: str, value: str) -> bool:
    if _BOUNDS[keyword] in ("array", "object"):
        return value.isdigit() and int(value) <= _MAX_COUNTED_ITEMS
    return not find_fault(f'start: %json {{"type": "{_BOUNDS[keyword]}", "{keyword}": {value}}}')


def _definition_name(node: Node) -> str:
    return str(node["$ref"]).removeprefix("#/$defs/")


def _children(node: Node) -> Iterator[Node]:
    for keyword in ("properties", "patternProperties"):
        yield from node.get(keyword, {}).values()
    for keyword in ("prefixItems", "allOf", "anyOf"):
        yield from node.get(keyword, ())
    yield from (node[keyword] for keyword in ("items", "additionalProperties") if node.get(keyword))


def _merged(nodes: Any) -> Node:
    merged: Node = {}
    for node in nodes:
        joined = {
            "properties": merged.get("properties", {}) | node.get("properties", {}),
            "required": merged.get("required", []) + node.get("required", []),
        }
        merged |= node | {keyword: value for keyword, value in joined.items() if value}
    return merged


def _types(node: Node) -> list[str]:
    declared = node.get("type") or ("object" if "properties" in node else list(TYPES))
    kinds = [declared] if isinstance(declared, str) else declared
    return [kind for kind in kinds if listed_values({**node, "type": kind}) != []]
