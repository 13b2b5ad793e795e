"""Prompts as earlier releases read them, so that the jobs which those began still resume.

Bulk outputs, benchmarks and traces know their prompts by id or by hash.
"""

from dataclasses import replace

from hf_hybrid_spec.data.prompts import Prompt


def as_version_1(prompt: Prompt) -> Prompt:
    """The prompt with the id and the limit that outputs of version 1 gave it."""
    source = prompt.source
    if source is None:
        return prompt
    if source.id_field not in ("id", "question_id"):
        prompt = replace(prompt, id=source.number)
    if source.budget_field != "max_new_tokens":
        prompt = replace(prompt, max_new_tokens=None)
    return prompt


def without_other_parts(prompt: Prompt) -> Prompt:
    """The prompt as it was read by the releases that dropped parts of a row."""
    source = prompt.source
    if source is None:
        return prompt
    tools = prompt.tools if source.tools_field == "tools" else None
    return replace(prompt, messages=source.conversation, tools=tools, response_format=None)
