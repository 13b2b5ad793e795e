"""Build the eight workloads' prompt files from their public sources.

    python benchmarks/workloads.py

Each source is cloned into --clones unless it is there. Prompts are split by group (a database, a
task, a restaurant), so that no group is in both `train` and `test`. Each source keeps its licence.
"""

import argparse
import csv
import io
import json
import random
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

SIZES = {"train": 96, "test": 24}
DEALING = ("train", "test", "train", "unused", "train")  # the groups go round these
Read = Callable[[str], str]  # a file of the source's last commit


class Row(NamedTuple):
    id: str
    group: object
    messages: list[dict[str, str]]


def turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def records(text: str) -> list[Any]:
    return [json.loads(line) for line in text.split("\n") if line.strip()]


def edit(read: Read) -> Iterator[Row]:
    for task in records(read("edit_eval/edit_eval.jsonl")):
        if 200 <= len(task["input"]) <= 2000:
            text = (
                f"```python\n{task['input'].strip()}\n```\n\n{task['instruction']}\n"
                "Reply with the complete updated code only."
            )
            yield Row(task["task_id"], task["task_id"], [turn("user", text)])


def tools(read: Read) -> Iterator[Row]:
    form = [{"name": "function_name", "arguments": {"argument": "value"}}]
    for part in ("parallel", "simple_python"):
        path = f"berkeley-function-call-leaderboard/bfcl_eval/data/BFCL_v4_{part}.json"
        for case in records(read(path))[:200]:
            system = (
                "You call functions to answer the user. The functions are:\n"
                f"<tools>{json.dumps(case['function'])}</tools>\n"
                f"Answer with the calls alone, in this form:\n{tool_call(form)}"
            )
            messages = [turn("system", system), turn("user", case["question"][0][-1]["content"])]
            yield Row(case["id"], case["function"][0]["name"], messages)


def tool_call(calls: list[dict[str, Any]]) -> str:
    return f"<tool_call>{json.dumps(calls)}</tool_call>"


def sql(read: Read) -> Iterator[Row]:
    databases, questions = (
        json.loads(read(f"evaluation_examples/examples/{name}.json")) for name in ("tables", "dev")
    )
    schemas = {database["db_id"]: schema(database) for database in databases}
    queries = set()
    for index, question in enumerate(questions):
        tables, query = schemas[question["db_id"]], question["query"]
        if len(tables) < 900 and len(query) > 80 and query not in queries:
            queries.add(query)
            ask = f"Write one SQL query, and nothing else, that answers: {question['question']}"
            yield Row(
                f"spider-dev-{index}", question["db_id"], [turn("user", f"{tables}\n\n{ask}")]
            )


def schema(database: dict[str, Any]) -> str:
    statements = []
    for number, table in enumerate(database["table_names_original"]):
        columns = [name for owner, name in database["column_names_original"] if owner == number]
        statements.append(f"CREATE TABLE {table} ({', '.join(columns)});")
    return "\n".join(statements)


def extract(read: Read) -> Iterator[Row]:
    ask = (
        "Fill a JSON object with the keys name, eat_type, food, price_range, customer_rating, "
        "area, family_friendly and near from this text. Use null for what it does not say. "
        "Reply with the JSON only."
    )
    descriptions: dict[str, str] = {}
    for line in csv.DictReader(io.StringIO(read("devset.csv"))):
        descriptions.setdefault(line["mr"], line["ref"])
    for index, (facts, text) in enumerate(descriptions.items()):
        name = facts.removeprefix("name[").partition("]")[0]
        yield Row(f"e2e-dev-{index}", name, [turn("user", f"{ask}\n\n{text}")])


def agent(read: Read) -> Iterator[Row]:
    """A conversation up to the first time that the agent answers the user after a tool result."""
    for run in json.loads(read("historical_trajectories/gpt-4o-airline.json")):
        steps = run["traj"]
        ends = (
            index
            for index, step in enumerate(steps[4:], 4)
            if (steps[index - 1]["role"], step["role"]) == ("tool", "assistant")
            and not step.get("tool_calls")
        )
        messages = list(map(as_text, steps[: next(ends, 0)]))
        if run["trial"] == 0 and 0 < sum(len(message["content"]) for message in messages) < 10_000:
            yield Row(f"tau-airline-{run['task_id']}", run["task_id"], messages)


def as_text(step: dict[str, Any]) -> dict[str, str]:
    if step["role"] == "tool":
        return turn("user", f"<tool_response>{step['content']}</tool_response>")
    functions = [call["function"] for call in step.get("tool_calls") or ()]
    calls = [
        {"name": function["name"], "arguments": json.loads(function["arguments"])}
        for function in functions
    ]
    return turn(step["role"], tool_call(calls) if calls else step["content"])


def spec_bench(categories: str, max_length: int, read: Read) -> Iterator[Row]:
    for question in records(read("data/spec_bench/question.jsonl")):
        number, text = question["question_id"], question["turns"][0]
        if question["category"] in categories.split() and len(text) <= max_length:
            yield Row(f"spec-bench-{number}", number, [turn("user", text)])


CHAT = "writing roleplay reasoning coding stem humanities"
# The repository on GitHub, what reads it, and the most new tokens.
WORKLOADS: dict[str, tuple[str, Callable[[Read], Iterator[Row]], int]] = {
    "agent": ("sierra-research/tau-bench", agent, 192),
    "chat": ("hemingkx/Spec-Bench", partial(spec_bench, CHAT, 1000), 192),
    "edit": ("qishenghu/InstructCoder", edit, 256),
    "extract": ("tuetschek/e2e-dataset", extract, 128),
    "math": ("hemingkx/Spec-Bench", partial(spec_bench, "math_reasoning", 1000), 192),
    "sql": ("taoyds/spider", sql, 96),
    "summarize": ("hemingkx/Spec-Bench", partial(spec_bench, "summarization", 3600), 160),
    "tools": ("ShishirPatil/gorilla", tools, 128),
}


def reader(clones: Path, repository: str) -> Read:
    if not (clone := clones / repository).exists():
        url = f"https://github.com/{repository}"
        subprocess.run(["git", "clone", "--bare", "--depth", "1", url, clone], check=True)
    show = "git", "-C", str(clone), "show"
    return lambda path: subprocess.check_output([*show, f"HEAD:{path}"], encoding="utf-8")


def split(rows: list[Row], seed: str) -> dict[str, list[Row]]:
    groups, shuffler = sorted({str(row.group) for row in rows}), random.Random(seed)
    shuffler.shuffle(groups)
    shuffler.shuffle(rows)
    dealt = {group: DEALING[index % len(DEALING)] for index, group in enumerate(groups)}
    return {
        name: [row for row in rows if dealt[str(row.group)] == name][:size]
        for name, size in SIZES.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clones", type=Path, default=Path("workloads/clones"))
    parser.add_argument("--output", type=Path, default=Path("workloads"))
    arguments = parser.parse_args()
    for name, (repository, source, budget) in WORKLOADS.items():
        for part, rows in split(list(source(reader(arguments.clones, repository))), name).items():
            path = arguments.output / part / f"{name}.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
            prompts = ({"id": r.id, "messages": r.messages, "max_new_tokens": budget} for r in rows)
            lines = (json.dumps(prompt, ensure_ascii=False) + "\n" for prompt in prompts)
            path.write_text("".join(lines), encoding="utf-8")
            print(f"{path}: {len(rows)} prompts")


if __name__ == "__main__":
    main()
