import gzip
import json
import sys

import openpyxl
import pyarrow.parquet
import pytest

from hf_hybrid_spec.bulk.reading import Reading
from hf_hybrid_spec.data import files, prompts
from hf_hybrid_spec.data.fields import RESPONSE_FIELDS
from hf_hybrid_spec.data.prompts import Prompt, read_prompts
from tests import tiny

TEXTS = ["caf\u00e9, please", 'say "hi"; then go']
USER, ANSWER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}
CLEAN = {
    "lines.jsonl": "".join(json.dumps({"prompt": t}, ensure_ascii=False) + "\n" for t in TEXTS),
    "array.json": json.dumps([{"Text": text} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "unnamed": "".join(json.dumps({"prompt": text}) + "\n" for text in TEXTS),
    "plain.txt": "\n".join(TEXTS),
    "commas.csv": 'id,prompt\n1,"caf\u00e9, please"\n2,"say ""hi""; then go"\n',
    "excel.csv": 'Prompt;\n;\nID; PROMPT \n1;caf\u00e9, please\n;\n2;"say ""hi""; then go"\n',
    "title.csv": "My prompts, March\n\nprompt\n" + "\n".join(TEXTS),
    "tabs.tsv": "text\tnote\n" + "".join(f"{text}\tx\n" for text in TEXTS),
}
SAVED = {
    "as it is": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n\n") + "\n \n").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="mine.jsonl", **options):
        text = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_prompts([tmp_path / name], **options)

    return read


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(read, name, saved):
    found = read(SAVED[saved](CLEAN[name]), name)
    assert [prompt.messages for prompt in found] == [[USER | {"content": t}] for t in TEXTS]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER]},
        {"messages": [USER, ANSWER]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "ho"}]},
        {"turns": ["hi"]},
        {"prompt": [USER]},
    ],
)
def test_conversations(read, row):
    assert read(row | {"id": 7, "max_new_tokens": 5}) == [Prompt("7", "mine", [USER], 5)]


def test_a_table_with_options_and_a_cell_of_several_lines(read):
    text = 'Prompt,Max New Tokens,System\r\n"a\r\n\r\nb",64.0,be brief\r\nc,,\r\n'
    first, second = read(gzip.compress(text.encode()), "mine.csv.gz")
    assert [message["content"] for message in first.messages] == ["be brief", "a\n\nb"]
    assert (first.id, first.max_new_tokens, second.id, second.max_new_tokens) == (
        "2",
        64,
        "5",
        None,
    )


@pytest.mark.parametrize(
    "row", [{"prompt": "hi", "completion": "ho"}, {"messages": [USER, ANSWER]}]
)
def test_logs_have_responses(read, row):
    (prompt,) = read(row, responses=RESPONSE_FIELDS)
    assert (prompt.messages, prompt.response) == ([USER], "ho")
    with pytest.raises(ValueError, match="line 1: no response"):
        read({"prompt": "hi"}, responses=RESPONSE_FIELDS)


@pytest.mark.parametrize(
    "line",
    [
        '{"prompt": "cut',
        "[1]",
        "{}",
        '{"prompt": 5}',
        '{"prompt": " "}',
        '{"prompt": "\\ud83d"}',
        '{"messages": ["hi"]}',
        '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
        '{"messages": [{"role": "assistant", "content": "ho"}]}',
        '{"prompt": "a", "max_new_tokens": 0}',
        '{"prompt": "a", "max_new_tokens": true}',
        "[" * 100_000,
    ],
    ids=lambda line: line[:60],
)
def test_a_bad_json_row_is_named_by_file_and_line(read, line):
    with pytest.raises(ValueError, match=r"mine\.jsonl, line 3"):
        read(CLEAN["lines.jsonl"] + line)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,prompt\n1,a\n2,b, and c\n", "line 3: more cells than columns"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: a cell's quotes"),
        ("a.csv", "id,prompt\n1,a\n2,\n", "line 3: no prompt"),
        ("a.csv", "prompt,max_new_tokens\na,1.000\n", "line 2: .max_new_tokens"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("a.csv", "id,question\n1,a\n", "--field"),
        ("a.csv", "prompt\n", "no rows"),
        ("a.json", '[\n{"prompt": "a"},\n{"promt": "b"}\n]', "line 3: no prompt"),
        ("a.json", '[{"prompt": "a"},', "cut short"),
        ("a.txt", b"one\ncaf\xe9\n", "line 2: .*UTF-8"),
        ("a.ods", b"PK\3\4\x14\0\0\0\xff", "not a text file"),
        ("a.xlsx", b"PK\3\4\x14\0\0\0", "as an Excel workbook"),
        ("a.parquet", b"PAR1", "as a Parquet file"),
        ("a.tsv", 'id\tprompt\n1\t"To be\n2\tWho?\n3\tIn cm: 12"\n', "line 2: quotes join"),
        ("a.jsonl", '{"instruction": "a", "history": ["b"]}', "pairs"),
        ("a.txt", "", "no rows"),
    ],
)
def test_a_bad_file_says_what_to_mend(read, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(content, name)


def test_size_limits(read, monkeypatch):
    with pytest.raises(ValueError, match=r"line 1: .* at most 2,000,000 characters"):
        read("x" * files.MAX_ROW_CHARACTERS, "long.txt")
    monkeypatch.setattr(prompts, "MAX_BYTES", 2**20)
    data = b"x\n" * 2**20
    for name, content in {"big.txt": data, "big.txt.gz": gzip.compress(data)}.items():
        with pytest.raises(ValueError, match="more than 1 MiB"):
            read(content, name)


def test_the_chat_template_is_applied_and_its_refusal_names_the_row(read):
    (prompt,), tokenizer = read({"prompt": "hi", "tools": [{"name": "add"}]}), tiny.tokenizer()
    with pytest.raises(ValueError, match=r'mine\.jsonl, line 1: its "tools" cannot be shown'):
        prompt.encode(tokenizer)
    tokenizer.chat_template = (
        "{{ tools[0].name }}|{{ messages[0].content }}|{{ add_generation_prompt }}"
    )
    assert tokenizer.decode(prompt.encode(tokenizer)) == "add|hi|True"
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match=r"mine\.jsonl, line 1: .*roles must alternate"):
        prompt.encode(tokenizer)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_piece_may_end_anywhere(read, monkeypatch, name, encoding):
    texts = [f"é 🙂 {'x' * number}]" for number in range(12)]
    objects = [json.dumps({"prompt": text}, ensure_ascii=False) for text in texts]
    lines = {"a.jsonl": objects, "a.json": ["[", ",\r\n".join(objects), "]"], "a.txt": texts}
    data = "\r\n".join(lines.get(name, ["prompt", *texts])).encode(encoding)
    first = 1 if name in ("a.jsonl", "a.txt") else 2
    for size in range(24, 50):
        monkeypatch.setattr(files, "CHUNK_BYTES", size)
        found = [(int(p.id), p.messages[0]["content"]) for p in read(data, name)]
        assert found == list(enumerate(texts, first))


def contents(found):
    return [message["content"] for prompt in found for message in prompt.messages]


@pytest.mark.parametrize("column", [None, "instruction"])
def test_alpaca(read, column):
    row = {"instruction": "Sort", "input": "9 2", "output": "2 9", "text": "## Sort 9 2 ## 2 9"}
    assert contents(read(row, column=column)) == ["Sort\n\n9 2"]
    row = {"instruction": "Again", "input": "", "history": [["hi", "ho"]]}
    assert read(row, column=column)[0].messages == [USER, ANSWER, USER | {"content": "Again"}]


@pytest.mark.parametrize(
    "row",
    [
        {"custom_id": "a", "body": {"messages": [USER], "max_completion_tokens": 5}},
        {"custom_id": "a", "body": {"input": "hi", "max_output_tokens": 5}},
        {"task_id": "a", "prompt": "hi", "max_tokens": 5, "body": "the text of a letter"},
    ],
)
def test_requests_and_tasks(read, row):
    assert read(row) == [Prompt("a", "mine", [USER], 5)]


def test_a_system_in_parts_a_single_tool_and_null_content(read):
    row = {"system": [{"type": "text", "text": "Be brief"}], "tools": {"name": "f"}}
    found = read(row | {"messages": [USER, ANSWER | {"content": None}, USER]})
    assert (contents(found), found[0].tools) == (["Be brief", "hi", "", "hi"], [{"name": "f"}])


def test_only_a_quoted_cell_keeps_its_space(read):
    found = read('id,prompt\r\r\n" 1 ","    return ""x""\r\r\n"\r\r\n2,  b \r\r\n', "a.csv")
    assert (contents(found), found[0].id) == (['    return "x"\n', "b"], "1")
    assert contents(read('id\tprompt\n1\t"if x:\n\ty"\n', "a.tsv")) == ["if x:\n\ty"]
    with pytest.warns(UserWarning, match="one cell"):
        assert contents(read('prompt\n"a\nb"\n', "a.tsv")) == ["a\nb"]


def test_parquet(tmp_path):
    rows = [{"messages": [USER | {"name": "me"}], "picture": b"\xff"}, {"messages": [USER]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    expected = [Prompt(str(n), "a", row["messages"]) for n, row in enumerate(rows, 1)]
    assert read_prompts([path]) == expected


def test_xlsx(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Notes"])
    sheet = book.create_sheet("mine")
    for row in ["March"], [], ["ID", "Prompt", "Max tokens"], [7, "  hi", 5], [], [None, "=1+1"]:
        sheet.append(row)
    book.save(path)
    found = read_prompts([path])
    assert contents(found) == ["  hi", "=1+1"]
    assert [(prompt.id, prompt.max_new_tokens) for prompt in found] == [("7", 5), ("6", None)]
    book.create_sheet("more").append(["prompt"])
    book.save(path)
    with pytest.raises(ValueError, match=r"sheets \['mine', 'more'\]"):
        read_prompts([path])


@pytest.mark.parametrize(
    ("extra", "module"), [("xlsx", "openpyxl"), ("parquet", "pyarrow.parquet")]
)
def test_a_missing_extra_is_named(read, monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=f"the `{extra}` extra"):
        read("", f"a.{extra}")


@pytest.mark.parametrize(
    ("name", "head", "unit", "message"),
    [
        ("a.csv", b"prompt,id\n", b'"' + b"a" * 1000 + b'\n",', "line 2: a row may have"),
        ("a.csv", b"prompt,id\n", b",\n", "empty rows"),
        ("a.jsonl", b'{"prompt": "', b"a", "line 1: a row may have"),
        ("a.jsonl", b'{"prompt": [', b"0,", "line 1: a row may have"),
        ("a.txt", b"", b"a", "line 1: a row may have"),
        ("a.txt", b"", b"\r", "blank characters"),
        ("a.json", b"", b"\n", "blank characters"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_endless_file_is_refused_before_its_end(tmp_path, name, head, unit, message):
    body = gzip.compress(unit * (2**20 // len(unit))) * 20
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(head) + body + b"damaged end")
    with pytest.raises(ValueError, match=message):
        list(Reading().prompts(path))


def test_a_max_tokens_that_is_no_number_sets_no_limit_and_says_so(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a", "max_tokens": "many"}')
    with pytest.warns(UserWarning, match='"max_tokens" is no limit'):
        assert prompts.read_prompts([path])[0].max_new_tokens is None


def test_predictions(tmp_path):
    parts = [{"type": "text", "text": text} for text in "ab"]
    body = {"messages": [USER], "prediction": {"type": "content", "content": parts}}
    given = [
        {"prompt": "hi", "Prediction": prediction}
        for prediction in (" old\n", ["a", "b"], None, 0.5)
    ]
    path = tmp_path / "in.jsonl"
    path.write_text("\n".join(map(json.dumps, [*given, {"body": body}])))
    with pytest.warns(UserWarning, match='"prediction" is not used here'):
        found = [prompt.prediction for prompt in read_prompts([path])]
    assert found == [(" old\n",), ("a", "b"), (), (), ("ab",)]
    (path := tmp_path / "in.csv").write_text('prompt,prediction\nhi,"def f():\n  pass"\nho,\n')
    assert [prompt.prediction for prompt in read_prompts([path])] == [("def f():\n  pass",), ()]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"instruction": "Sort", "instances": [{"input": "9 2", "output": "2 9"}]},
            ["Sort\n\n9 2"],
        ),
        ({"instruction": "Sort", "Instances": '[{"Input": "9 2"}]'}, ["Sort\n\n9 2"]),
        ({"instruction": "Sing", "instances": [{"input": "", "output": "La"}]}, ["Sing"]),
        ({"prompt": "Sort", "context": "9 2"}, ["Sort\n\n9 2"]),
        ({"prompt": "Sort 9 2", "input": "9 2"}, ["Sort 9 2"]),
        ({"prompt": "Again", "history": [["hi", "ho"]]}, ["hi", "ho", "Again"]),
        ({"prompt": "hi", "system_prompt": "Be brief"}, ["Be brief", "hi"]),
        ({"system": "A", "messages": [{"role": "system", "content": "B"}, USER]}, ["A", "B", "hi"]),
    ],
)
def test_no_part_of_a_row_drops_out(read, row, expected):
    assert contents(read(row)) == expected


def test_a_row_with_several_inputs_is_refused(read):
    with pytest.raises(ValueError, match=r'line 1: "instances" holds 2 inputs'):
        read({"instruction": "Sort", "instances": [{"input": "9 2"}, {"input": "8 3"}]})


@pytest.mark.parametrize(
    ("name", "content", "rivals"),
    [
        ("a.csv", "instruction,text\nName the city,Ann is in Oslo\n", '"text" and "instruction"'),
        ("a.csv", "id,prompt,text\n1,Name the city,Ann is in Oslo\n", '"prompt" and "text"'),
        ("a.csv", "prompt,text\nName the city,Name the city: Oslo\n", '"prompt" and "text"'),
        ("a.jsonl", {"messages": [USER], "prompt": "bye"}, '"messages" and "prompt"'),
        ("a.jsonl", {"messages": [USER], "turns": ["bye"]}, '"messages" and "turns"'),
        ("a.jsonl", {"prompt": "hi", "body": {"input": "bye"}}, '"prompt" and "body"'),
    ],
)
def test_two_fields_that_could_each_be_the_prompt(read, name, content, rivals):
    with pytest.raises(ValueError, match=f"line [12]: {rivals} could each be the prompt.*--field"):
        read(content, name)
    assert len(read(content, name, column=rivals.split('"')[1])) == 1


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ANSWER], "prompt": "hi", "turns": 2},
        {"messages": [USER, ANSWER], "text": "<user>hi<assistant>ho"},
        {"prompt": "hi", "completion": "ho", "text": "hi ho"},
    ],
)
def test_a_second_form_of_the_same_prompt_is_no_rival(read, row):
    assert contents(read(row)) == ["hi"]


def test_with_a_field_a_tables_other_columns_do_not_reach_the_model(read):
    table = "ID,Description,System,Context,Tools,Max tokens,Seed\n7,It hums,CRM,web,saw,3,21\n"
    with pytest.warns(UserWarning, match='"context" or .* is not used'):
        found = read(table, "a.csv", column="description")
    assert found == [Prompt("7", "a", [USER | {"content": "It hums"}])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"turns": ["hi", "and then?"]}, 'its later "turns" follow answers'),
        ({"prompt": "hi", "tools": "a saw"}, '"tools" must be a list'),
    ],
)
def test_turns_and_tools_that_cannot_be_shown(read, row, message):
    with pytest.raises(ValueError, match=f"line 1: {message}"):
        read(row)
