"""A message is rendered by a chat template and parsed again, and must come back as it was.

    python -m tests.dialects.round_trip FOLDER

checks every `.jinja` file under the folder. Its tokenizer has a token for each byte, and one for
each text in the template that looks like a special token.
"""

import json
import random
import re
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from hf_hybrid_spec.dialects.forms import PYTHON
from hf_hybrid_spec.dialects.learning import THINKING_ON, dialect_of
from hf_hybrid_spec.dialects.marks import AddedTokens
from hf_hybrid_spec.dialects.pieces import ARGUMENTS, CALL, REASONING, TEXT, WHOLE, text_of
from hf_hybrid_spec.dialects.reader import AnswerReader
from hf_hybrid_spec.dialects.tools import Tools
from hf_hybrid_spec.dialects.turn import Turn
from hf_hybrid_spec.hf.constraint import new_matcher, read_vocabulary
from hf_hybrid_spec.prefixes.prefix import common_length
from tests.serving import models

BAR = "\N{FULLWIDTH VERTICAL LINE}"
SPECIAL = re.compile(
    rf"<\|[\w:\"|]{{1,40}}>|<\w{{1,40}}\|>|<{BAR}[^<>{BAR} ]{{1,40}}{BAR}>|{BAR}DSML{BAR}|\[e~\["
    r"|\[/?[A-Z_]{3,20}\]|<(?:end|start)_of_\w+>|<seed:[be]os>|<SPECIAL_\d+>|<sep>"
)
PLAIN = re.compile(r"</?(?:think|tool_call)>")


def described(kind, **more):
    return {"type": kind, "description": "A value.", **more}


PLACE = {"line": described("integer"), "tags": described("array", items={"type": "string"})}
EDIT = {
    "type": "object",
    "properties": {
        "after": described("string"),
        "before": described("string"),
        "count": described("string"),
        "dry-run": described("boolean"),
        "note": described("string") | {"type": ["string", "null"]},
        "place": {"$ref": "#/$defs/place", "description": "A value."},
        "weight": described("number"),
    },
    "required": ["after", "before"],
    "$defs": {"place": {"type": "object", "properties": PLACE, "required": ["line"]}},
}
FUNCTIONS = [
    {"name": "edit-file", "description": "Edits.", "parameters": EDIT},
    {"name": "now", "description": "Tells.", "parameters": {"type": "object", "properties": {}}},
]
# Not every template can list a reference or a union, and the list makes no difference to a reply.
LISTED = Tools(
    [function | {"parameters": FUNCTIONS[1]["parameters"]} for function in FUNCTIONS]
).for_template
AWKWARD = {
    "after": "    if a < b:\n\treturn \"<b>é🙂</b>\" + '\\n'  \n",
    "before": "\n{x: [1]}, y=2)",
    "count": "12",
    "dry-run": True,
    "note": "None of these",
    "place": {"line": -3, "tags": [" a, b", ""]},
    "weight": 0.5,
}
CALLS = [("edit-file", AWKWARD), ("now", {}), ("edit-file", {"after": "", "before": "null"})]
THOUGHT, ANSWER = "First 1 < 2.\n\nThen [so].", "Here: <b>2</b>\n  [1] it is."
QUESTION = [{"role": "user", "content": "Which?"}]


class Template:
    def __init__(self, source, has_tokens=True):
        self.tokenizer = tokenizer = models.tokenizer(source)
        tokenizer.add_tokens(sorted(set(SPECIAL.findall(source))), special_tokens=True)
        tokenizer.add_tokens(sorted(set(PLAIN.findall(source))) * has_tokens)
        self.added = AddedTokens(tokenizer)
        self.dialect = dialect_of(tokenizer, self.added)

    def render(self, turns, tools, opens_reply):
        options = {"tools": tools, "add_generation_prompt": opens_reply, **THINKING_ON}
        return self.tokenizer.apply_chat_template(turns, tokenize=False, **options)

    def turn(self, tools):
        prompt = self.render(QUESTION, LISTED, True)
        return Turn(self.tokenizer, self.added, self.dialect, tools, prompt)

    def written(self, turn, thought, text, calls):
        """The reply as the template writes it after the prompt, and the turn that it starts in."""
        message = {"role": "assistant", "content": text}
        if thought and self.dialect.reasoning:
            message[self.dialect.reasoning.field] = thought
        for number, (name, arguments) in enumerate(calls):
            function = {"name": name, "arguments": arguments}
            entry = {"id": f"call0000{number}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        try:
            whole = self.render([*QUESTION, message], LISTED, False)
        except TypeError:  # it takes the arguments as text
            for entry in message["tool_calls"]:
                entry["function"]["arguments"] = json.dumps(entry["function"]["arguments"])
            whole = self.render([*QUESTION, message], LISTED, False)
        prompt, tokens = (self.encode(t.rpartition("Which?")[2]) for t in (turn.prompt, whole))
        shared = common_length(prompt, tokens)
        starts = THOUGHT, self.dialect.reasoning.closing if self.dialect.reasoning else THOUGHT
        prompt = ""
        if (
            self.tokenizer.decode(tokens[shared:])
            .lstrip()
            .startswith(tuple(map(str.strip, starts)))
        ):
            prompt = turn.prompt if turn.is_reasoning else self.tokenizer.decode(tokens[:shared])
        ends = {*turn.ends, models.EOS}
        end = next((n for n in range(shared, len(tokens)) if tokens[n] in ends), len(tokens))
        return Turn(self.tokenizer, self.added, self.dialect, turn.tools, prompt), tokens[
            shared:end
        ]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def matcher(self, grammar):
        vocabulary = read_vocabulary(self.tokenizer, len(self.tokenizer), [models.EOS])
        matcher = new_matcher(vocabulary, grammar)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, grammar, tokens):
        matcher = self.matcher(grammar)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def message_of(pieces):
    """The reasoning, the text, and the whole calls."""
    calls, name, arguments = [], "", ""
    for kind, text in pieces:
        if kind == CALL:
            name, arguments = text, ""
        arguments += text * (kind == ARGUMENTS)
        if kind == WHOLE:
            calls.append((name, json.loads(arguments)))
    return text_of(pieces, REASONING).strip(), text_of(pieces, TEXT).strip(), calls


def read(turn, tokens, streams=False, is_whole=True):
    reader = AnswerReader(turn, (), streams=streams)
    return [piece for token in tokens for piece in reader.add(token)] + reader.end(is_whole)


def read_in_pieces(turn, tokens, seed):
    """As other tokenizers would cut the text. Without a seed it comes whole."""
    marks = turn.marks()
    parser, text = turn.new_parser(marks, streams=True), marks.marked(turn.tokenizer.decode(tokens))
    cuts = [] if seed is None else random.Random(seed).choices(range(len(text) + 1), k=40)
    bounds = zip([0, *sorted(cuts)], [*sorted(cuts), len(text)], strict=True)
    return [p for start, end in bounds for p in parser.feed(text[start:end])] + parser.close(True)


def check(template, calls=CALLS):
    """What the template leaves out of a reply, such as its text beside calls, cannot come back."""
    prompted = template.turn(Tools(FUNCTIONS))
    calls = calls if template.dialect.calls[0].between is not None else calls[:1]
    checked = 0
    for message in (THOUGHT, ANSWER, calls), (THOUGHT, "", calls), (THOUGHT, ANSWER, []):
        written = None
        with suppress(Exception):  # some refuse reasoning, text and calls all at once
            written = template.written(prompted, *message)
        if written is None:
            continue
        turn, tokens = written
        shown = template.tokenizer.decode(tokens)
        expected = *(text if text in shown else "" for text in message[:2]), message[2]
        ways = [read(turn, tokens), read(turn, tokens, streams=True)]
        for pieces in *ways, *(read_in_pieces(turn, tokens, seed) for seed in (None, 0, 1)):
            assert message_of(pieces) == expected, f"{shown!r} gave {message_of(pieces)!r}"
        checked += bool(message[2])
    assert checked, "the template refuses the calls"


def verdict(source):
    template = Template(source)
    if not template.dialect.calls:
        return "general form", template.dialect.lack
    if not template.dialect.shows_calls:
        return "a known form, which it asks for but cannot write", ""
    outcome, calls = "round trip", CALLS
    _, tokens = template.written(template.turn(Tools(FUNCTIONS)), "", "", CALLS[:1])
    is_raw = AWKWARD["after"] in template.tokenizer.decode(tokens)
    if is_raw and template.dialect.calls[0].notation == PYTHON:
        outcome = "round trip without quotes in strings, which it does not escape"
        calls = [("edit-file", AWKWARD | {"after": "  a\n"}), *CALLS[1:]]
    try:
        check(template, calls)
    except AssertionError as error:
        return "FAILED", str(error)
    return outcome, ""


def main():
    counts = Counter()
    for path in sorted(Path(sys.argv[1]).rglob("*.jinja")):
        outcome, detail = verdict(path.read_text())
        counts[outcome] += 1
        print(f"{path.stem}: {outcome}" + f" ({detail:.1500})" * bool(detail))
    print(*(f"{count} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    sys.exit(0 if counts and not counts["FAILED"] else 1)


if __name__ == "__main__":
    main()
