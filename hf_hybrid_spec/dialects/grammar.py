"""The grammar of a whole turn in its dialect: any reasoning, and then calls or an answer."""

from typing import Any

from hf_hybrid_spec.dialects.argument_rules import arguments_rule
from hf_hybrid_spec.dialects.forms import CallForm, Dialect, Reasoning, Tagged, Wrapped
from hf_hybrid_spec.dialects.marks import Marks
from hf_hybrid_spec.dialects.parser import is_tag
from hf_hybrid_spec.dialects.rules import ANYTHING, Rules, quoted
from hf_hybrid_spec.dialects.tools import Tools

_SPACE = "/[ \\n]{1,4}/?"


def grammar_for(
    dialect: Dialect, marks: Marks, tools: Tools, answer_rule: str | None, is_reasoning: bool
) -> str:
    rules = Rules(marks)
    text_opening = rules.literal(dialect.text_opening)
    answers = []
    if not tools.required:
        text = rules.add(answer_rule or ANYTHING)
        answers.append(f"{text_opening} {text} {rules.optional(dialect.text_closing)}")
    if tools.functions:
        form = dialect.calls[0]
        calls = _calls(rules, form, tools)
        answers.append(f"{rules.literal(form.opening.lstrip(chr(10)))} {calls}")
        after_text = form.after_text or form.opening
        if not (tools.required or answer_rule) and is_tag(after_text, marks):
            answers.append(f"{text_opening} {rules.until(after_text.lstrip())} {calls}")
    thought = "" if dialect.reasoning is None else _thought(rules, dialect.reasoning, is_reasoning)
    return rules.text(f"{thought} {rules.add(*answers)}")


def _thought(rules: Rules, reasoning: Reasoning, is_open: bool) -> str:
    after = rules.literal(reasoning.after) if reasoning.after.strip() else _SPACE
    rest = f"{rules.until(reasoning.closing.strip())} {after}"
    if is_open:
        return rest
    space = _SPACE if reasoning.opening.startswith("\n") else ""
    return f"({space} {rules.literal(reasoning.opening.strip(chr(10)))} {rest})?"


def _calls(rules: Rules, form: CallForm, tools: Tools) -> str:
    """From the first name on."""
    offered = [f for f in tools.functions if tools.allowed is None or f["name"] in tools.allowed]
    call = rules.add(*(_call(rules, form, tools, function) for function in offered))
    has_more = tools.parallel and form.between is not None
    more = f"({rules.literal(form.between or '')} {call})*" if has_more else ""
    return rules.add(f"{call} {more} {rules.literal(form.closing)}")


def _call(rules: Rules, form: CallForm, tools: Tools, function: dict[str, Any]) -> str:
    name, notation = function["name"], form.notation
    arguments = arguments_rule(rules, form, tools, function)
    ending = rules.literal(form.after_arguments, name)
    if isinstance(notation, Tagged):
        return f"{quoted(name)} {arguments}"
    if isinstance(notation, Wrapped):
        head = rules.literal(notation.before_name + quoted(name)[1:-1] + notation.after_name)
        if not form.opening.strip():  # nothing else tells it from free text
            head = rules.add(head, is_lazy=True)
        return f'{head} {arguments} "}}" {ending}'
    return f"{quoted(name)} {rules.literal(form.before_arguments, name)} {arguments} {ending}"
