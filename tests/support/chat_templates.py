"""Small chat templates, written for these tests: one for each dialect, with the habits of its family."""

_TOOLS = "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_EACH_ARGUMENT = "{% for k, v in c.function.arguments | items %}"
_RAW = "{{ v if v is string else v | tojson }}"


def _template(call, *, before="", between="", after="", think=("<think>\n", "\n</think>\n\n"), checks="", opens=""):
    """ChatML turns, with a family's calls and thoughts inside."""
    thought = (
        "{% if m.reasoning_content %}" + think[0] + "{{ m.reasoning_content }}" + think[1] + "{% endif %}"
        if think
        else ""
    )
    calls = (
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}" + call
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after + "{% endif %}"
    )  # fmt: skip
    source = (
        _TOOLS + "{% for m in messages %}" + checks + "<|im_start|>{{ m.role }}\n" + thought + "{{ m.content }}" + calls
        + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n" + opens + "{% endif %}"
    )  # fmt: skip
    # Jinja drops a newline that follows a block.
    return source.replace("%}\n", "%}{{ '\\n' }}")


def _refusing(condition, message):
    return "{% if " + condition + " %}{{ raise_exception('" + message + "') }}{% endif %}"


_ONE_SYSTEM = _refusing("m.role == 'system' and not loop.first", "One system message only.")
_NINE_CHARACTER_IDS = _refusing("m.role == 'tool' and m.tool_call_id | length != 9", "Ids have 9 characters.")
_ALTERNATING = _refusing("m.role != 'tool' and not loop.first and m.role == loop.previtem.role", "Take turns.")
_NO_USER_AFTER_TOOL = _refusing("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'", "Answer first.")
_MISTRAL = _ONE_SYSTEM + _NINE_CHARACTER_IDS + _ALTERNATING + _NO_USER_AFTER_TOOL


def _dsml(wrapper):
    return _template(
        f'<｜DSML｜invoke name="{_NAME}">\n{_EACH_ARGUMENT}<｜DSML｜parameter name="{{{{ k }}}}" '
        f'string="{{{{ (v is string) | tojson }}}}">{_RAW}</｜DSML｜parameter>\n{{% endfor %}}</｜DSML｜invoke>\n',
        before=f"<｜DSML｜{wrapper}>\n",
        after=f"</｜DSML｜{wrapper}>",
    )


_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
    f"<|start|>assistant to=functions.{_NAME}<|channel|>commentary json<|message|>{_JSON}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% elif m.role == 'tool' %}<|start|>tool<|message|>{{ m.content | tojson }}<|end|>"
    "{% elif m.role == 'user' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

_OBJECT = f'{{{{ "{{" }}}}"name": "{_NAME}", "arguments": {_JSON}}}'


def _json_list(before, after="", call=_OBJECT, **more):
    return _template(call, before=f"{before}[", between=", ", after=f"]{after}", **more)


def _block_of_tags(tag, after_name="", **more):
    calls, call, key, value = map(tag.format, ("tool_calls", "tool_call", "arg_key", "arg_value"))
    return _template(
        f"<{call}>{_NAME}{after_name}\n{_EACH_ARGUMENT}<{key}>{{{{ k }}}}</{key}>\n<{value}>{_RAW}</{value}>\n"
        f"{{% endfor %}}</{call}>\n",
        before=f"<{calls}>\n",
        after=f"</{calls}>",
        **more,
    )


def _message_run(start, thought, answer, close, call, *, before="", between=""):
    return (
        _TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% if m.reasoning_content %}" + start + thought + "{{ m.reasoning_content }}" + close + "{% endif %}"
        "{% if m.content %}" + start + answer + "{{ m.content }}" + close + "{% endif %}"
        "{% if m.tool_calls %}" + start + before + "{% for c in m.tool_calls %}" + call
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}{% endif %}"
        "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}" + start + "{% endif %}"
    )  # fmt: skip


def _attributes(call, parameter):
    return (
        f'<{call} name="{_NAME}">\n{_EACH_ARGUMENT}<{parameter} name="{{{{ k }}}}">{_RAW}</{parameter}>\n'
        f"{{% endfor %}}</{call}>"
    )


def telling(instructions):
    """Like SmolLM3's: it shows the tools and may say how to call them, but writes no earlier call."""
    return _template("", think=None).replace("Tools: ", instructions)


TEMPLATES = {
    "generic": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "hermes": _template(f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_JSON}}}\n</tool_call>', between="\n"),
    "qwen-xml": _template(
        f"<tool_call>\n<function={_NAME}>\n{_EACH_ARGUMENT}<parameter={{{{ k }}}}>\n"
        "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
        "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        between="\n",
        checks=_ONE_SYSTEM,
        opens="<think>\n{% if not enable_thinking %}\n</think>\n\n{% endif %}",
    ),
    "seed": _template(
        f"<seed:tool_call>\n<function={_NAME}>\n{_EACH_ARGUMENT}<parameter={{{{ k }}}}>{_RAW}</parameter>\n"
        "{% endfor %}</function>\n</seed:tool_call>",
        between="\n",
        think=("<seed:think>", "</seed:think>"),
    ),
    "glm": _template(
        f"<tool_call>{_NAME}\n{_EACH_ARGUMENT}<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{_RAW}</arg_value>\n"
        "{% endfor %}</tool_call>",
    ),
    "gemma4": _GEMMA_VALUE
    + _template(
        f"<|tool_call>call:{_NAME}{{{{ value(c.function.arguments) }}}}<tool_call|>",
        think=("<|channel>thought\n", "\n<channel|>"),
    ),
    "gpt-oss": _HARMONY,
    "llama3": _template(
        f'{{{{ "{{" }}}}"name": "{_NAME}", "parameters": {_JSON}}}',
        think=None,
        checks=_refusing("m.tool_calls and (m.tool_calls | length > 1 or m.content)", "One call, and nothing else."),
    ),
    "mistral": _template(
        f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_JSON}", think=("[THINK]", "[/THINK]"), checks=_MISTRAL
    ),
    "mistral-list": _template(
        f'{{{{ "{{" }}}}"name": "{_NAME}", "arguments": {_JSON}, "id": "{{{{ c.id }}}}"}}',
        before="[TOOL_CALLS][",
        between=", ",
        after="]",
        think=None,
        checks=_MISTRAL,
    ),
    # This one renders calls, but never lists the tools.
    "deepseek": _template(
        f"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        after="<｜tool▁calls▁end｜>",
    ).removeprefix(_TOOLS),
    # And this one wants arguments as text.
    "deepseek-r1": _template(
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{_NAME}\n```json\n{{{{ '' + c.function.arguments }}}}\n```"
        "<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        between="\n",
        after="<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "kimi-k2": _template(
        f"<|tool_call_begin|>functions.{_NAME}:{{{{ loop.index0 }}}}<|tool_call_argument_begin|>{_JSON}"
        "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "minimax-m2": _template(
        _attributes("invoke", "parameter") + "\n", before="<minimax:tool_call>\n", after="</minimax:tool_call>"
    ),
    "minicpm5": _template(_attributes("function", "param"), between="\n"),
    "minimax-m1": _template(_OBJECT + "\n", before="<tool_calls>\n", after="</tool_calls>"),
    "gigachat-3.1": _template(f"<|function_call|>{_OBJECT}", think=None),
    "gigachat-3": _template(f"<|message_sep|>\n\nfunction call<|role_sep|>\n{_OBJECT}", think=None),
    "functionary-3.1": _template(f"<function={_NAME}>{_JSON}</function>", think=None),
    "nemotron-v2": _json_list("<TOOLCALL>", "</TOOLCALL>"),
    "firefunction": _json_list(" functools", think=None),
    "apriel": _json_list(
        "<tool_calls>", "</tool_calls>", think=("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n")
    ),
    "apertus": _json_list(
        "<|tools_prefix|>",
        "<|tools_suffix|>",
        f'{{{{ "{{" }}}}"{_NAME}": {_JSON}}}',
        think=("<|inner_prefix|>", "<|inner_suffix|>"),
    ),
    "cohere": _json_list(
        "<|START_ACTION|>",
        "<|END_ACTION|>",
        f'{{{{ "{{" }}}}"tool_call_id": "{{{{ loop.index0 }}}}", "tool_name": "{_NAME}", "parameters": {_JSON}}}',
        think=("<|START_THINKING|>", "<|END_THINKING|>"),
    ),
    "granite-3": telling("Answer with <|tool_call|> and a JSON list, to use any of: "),
    "lfm2": telling("List of tools: "),
    "hy3": _block_of_tags(
        "{}:opensource", "<tool_sep:opensource>", think=("<think:opensource>", "</think:opensource>")
    ),
    "k2-horizon": _block_of_tags("ifm|{}", think=("<ifm|think>", "</ifm|think>")),
    "kimi-k3": _template(
        f'<|open|>call tool="{_NAME}" index="{{{{ loop.index }}}}"<|sep|>{_EACH_ARGUMENT}<|open|>argument '
        f"""key="{{{{ k }}}}" type="{{{{ 'string' if v is string else 'object' }}}}"<|sep|>{_RAW}"""
        "<|close|>argument<|sep|>{% endfor %}<|close|>call<|sep|>",
        before="<|close|>response<|sep|><|open|>tools<|sep|>",
        after="<|close|>tools<|sep|><|close|>message<|sep|>",
        think=("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"),
    ),
    "solar": _message_run(
        *("<|begin|>assistant", "<|think|>", "<|content|>", "<|end|>"),
        f"<|tool_call:begin|>{{{{ c.id }}}}<|tool_call:name|>{_NAME}<|tool_call:args|>{_JSON}<|tool_call:end|>",
        before="<|tool_calls|>",
    ),
    "inkling": _message_run(
        *("<|message_model|>", "<|content_thinking|>", "<|content_text|>", "<|end_message|>"),
        f'{_NAME}<|content_invoke_tool_json|>{{{{ "{{" }}}}"name":"{_NAME}","args":{_JSON}}}<|end_message|>',
        between="<|message_model|>",
    ),
    "muse": _message_run(
        *("<|start|>assistant", " to=self<|message|>", " to=user<|message|>", "<|eom|>"),
        f" to={_NAME}<|message|><atem:function_calls>\n{_attributes('atem:invoke', 'atem:parameter')}"
        "\n</atem:function_calls>",
        between="<|eom|><|start|>assistant",
    ),
}

# Users and the assistant strictly in turn, and no other role.
STRICT = (
    "{% for m in messages %}"
    + _refusing("m.role != ['user', 'assistant'][loop.index0 % 2]", "Take turns.")
    + "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
