"""A tool with everything that templates tend to leave out, and the words that show that they did not."""

from tests.support.chat import STRING, tool


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:1]}


NESTED = tool(
    {
        "referred": {"$ref": "#/$defs/Place"},
        "optional": {"anyOf": [_object(qqoptional=STRING), {"type": "null"}], "default": None},
        "either": {"oneOf": [_object(qqleft=STRING), _object(qqright={"const": "qqconstant"})]},
        "both": {"allOf": [_object(qqfirst=STRING), _object(qqsecond=STRING)]},
        "nullable": {**_object(qqnullable=STRING), "type": ["object", "null"]},
        "edits": {"type": "array", "items": _object(qqold_text=STRING, qqnew_text=STRING, qqevery_one=STRING)},
        "tree": {"$ref": "#/$defs/Tree"},
        "level": {"type": "integer", "enum": [4101, 4102], "default": 4101},
        "count": {"type": "integer", "maximum": 4103},
        "description": {"type": "string", "description": "qqkeyword"},
        "anything": {},
    },
    required=["referred"],
    **{
        "$defs": {
            "Place": _object(qqstreet={"type": "string", "description": "qqinner"}),
            "Tree": _object(qqleaf=STRING, children={"type": "array", "items": {"$ref": "#/$defs/Tree"}}),
        }
    },
)
NESTED_WORDS = [
    *["qqstreet", "qqinner", "qqoptional", "qqleft", "qqright", "qqconstant", "qqfirst", "qqsecond", "qqnullable"],
    *["qqold_text", "qqevery_one", "qqleaf", "4102", "4103", "qqkeyword", "anything"],
]
