"""Small chat templates of our own, each in the form of one family of models."""

from tests.dialects.round_trip import BAR

_VALUE = "{{ value if value is string else value | tojson }}"
_ARGUMENTS = "{% for key, value in call.function.arguments | items %}"
_NAME, _JSON = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
_THINK = (
    "{% if turn.reasoning_content %}<think>\n{{ turn.reasoning_content }}\n</think>\n\n{% endif %}"
)
_NO_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def _each_call(text, between=""):
    after = f"{{% if not loop.last %}}{between}{{% endif %}}"
    return f"{{% for call in turn.tool_calls or [] %}}{text}{after}{{% endfor %}}"


def _if_calls(before, calls, after=""):
    return f"{{% if turn.tool_calls %}}{before}{calls}{after}{{% endif %}}"


def _chat(reply, end="<|im_end|>", prompt="", header="<|im_start|>assistant\n", check=""):
    """Jinja would drop a line break after a statement, so each is written as an expression."""
    source = (
        "{% if tools %}<|im_start|>system\nOWN {{ tools | tojson }}<|im_end|>{% endif %}"
        f"{{% for turn in messages %}}{check}{{% if turn.role == 'assistant' %}}"
        f"{header}{reply}{end}"
        "{% else %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{header}{prompt}{{% endif %}}"
    )
    return source.replace("\n", "{{ '\\n' }}")


def _refuses(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


def _deepseek(name):
    return f"<{BAR}tool\N{LOWER ONE EIGHTH BLOCK}{name}{BAR}>"


_TEXT = "{{ turn.content }}"
_XML = (
    f"<tool_call>\n<function={_NAME}>\n{_ARGUMENTS}"
    f"<parameter={{{{ key }}}}>\n{_VALUE}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>"
)
_DSML = f"{BAR}DSML{BAR}"
_GEMMA_VALUE = """{% macro value(given) %}{% if given is string %}<|"|>{{ given }}<|"|>\
{% elif given is mapping %}{{ '{' }}{% for key, inner in given | dictsort %}{{ key }}:\
{{ value(inner) }}{{ ',' if not loop.last }}{% endfor %}}{% elif given is iterable %}[\
{% for item in given %}{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}]\
{% else %}{{ given | tojson }}{% endif %}{% endmacro %}"""

TEMPLATES = {
    "Hermes": _chat(
        _THINK
        + _TEXT
        + _each_call(f'\n<tool_call>\n{{"name": "{_NAME}", "arguments": {_JSON}}}\n</tool_call>'),
        prompt=_NO_THINKING,
    ),
    "Qwen3.5": _chat(
        f"<think>\n{{{{ turn.reasoning_content }}}}\n</think>\n\n{_TEXT}" + _each_call(_XML, "\n"),
        prompt="<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}",
        check=_refuses("turn.role in ['system', 'developer'] and not loop.first"),
    ),
    "GLM": _chat(
        _THINK
        + _TEXT
        + _each_call(
            f"<tool_call>{_NAME}{_ARGUMENTS}<arg_key>{{{{ key }}}}</arg_key>"
            f"<arg_value>{_VALUE}</arg_value>{{% endfor %}}</tool_call>"
        ),
        end="",
    ),
    "DeepSeek V3": _chat(
        _TEXT
        + _if_calls(
            _deepseek("calls_begin"),
            _each_call(f"{_deepseek('begin')}{_NAME}{_deepseek('sep')}{_JSON}{_deepseek('end')}"),
            _deepseek("calls_end"),
        )
    ),
    "DeepSeek V4": _chat(
        _THINK
        + _TEXT
        + _if_calls(
            f"\n\n<{_DSML}tool_calls>\n",
            _each_call(
                f'<{_DSML}invoke name="{_NAME}">\n{_ARGUMENTS}'
                f'<{_DSML}parameter name="{{{{ key }}}}" '
                f'string="{{{{ (value is string) | tojson }}}}">{_VALUE}</{_DSML}parameter>\n'
                f"{{% endfor %}}</{_DSML}invoke>\n"
            ),
            f"</{_DSML}tool_calls>",
        )
    ),
    "Mistral": _chat(
        "{% if turn.reasoning_content %}[THINK]{{ turn.reasoning_content }}[/THINK]{% endif %}"
        + _TEXT
        + _each_call(
            _refuses("call.id | length != 9")
            + f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ call.id }}}}[ARGS]{_JSON}"
        )
    ),
    "Llama 3": _chat(
        "{{ turn.content if not turn.tool_calls }}"
        + _each_call(f'{{{{ "{{" }}}}"name": "{_NAME}", "parameters": {_JSON}}}'),
        check=_refuses("turn.tool_calls and turn.tool_calls | length > 1"),
    ),
    "Python": _chat(
        _TEXT
        + _if_calls(
            "<|calls|>[",
            _each_call(
                f"{_NAME}({_ARGUMENTS}{{{{ key }}}}={{{{ value | tojson }}}}"
                "{{ ', ' if not loop.last }}{% endfor %})",
                ", ",
            ),
            "]<|calls_end|>",
        )
    ),
    "Gemma 4": _GEMMA_VALUE
    + _chat(
        "{% if turn.reasoning_content %}<|channel>thought\n{{ turn.reasoning_content }}<channel|>"
        + f"{{% endif %}}{_TEXT}"
        + _each_call(
            f"<|tool_call>call:{_NAME}{{{{ value(call.function.arguments) }}}}<tool_call|>"
        ),
        end="{{ '<|tool_response>' if turn.tool_calls else '<turn|>' }}",
    ),
    "gpt-oss": _chat(
        "{% if turn.thinking %}<|channel|>analysis<|message|>{{ turn.thinking }}<|end|>"
        "<|start|>assistant{% endif %}{% if turn.tool_calls %}{% set call = turn.tool_calls[0] %}"
        f"<|channel|>commentary to=functions.{_NAME} <|constrain|>json<|message|>{_JSON}<|call|>"
        f"{{% else %}}<|channel|>final<|message|>{_TEXT}<|return|>{{% endif %}}",
        end="",
        header="<|start|>assistant",
    ),
}
# Its calls would come back wrong, so it must not be trusted.
ESCAPING = _chat(_TEXT + _each_call(_XML.replace(_VALUE, "{{ value | e }}")))
GRANITE = _chat(_TEXT).replace("OWN", "Use <|tool_call|> followed by a JSON list.")
