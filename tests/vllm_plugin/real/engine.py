"""One vLLM engine, in a process of its own: `engine.py REPORT TOKENS CONFIG ROUND...`."""

import cpu  # noqa: F401

# isort: split
import json
import sys
from collections import Counter
from pathlib import Path

from vllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = Path(__file__).parents[3] / "hf_hybrid_spec/bench/builtin.jsonl"


def decode(llm, name, max_tokens):
    """All prompts at once. In the round "disturbed", one is aborted and the rest are preempted."""
    engine, tokenizer, outputs, steps = llm.llm_engine, llm.get_tokenizer(), {}, Counter()
    for row in map(json.loads, PROMPTS.read_text().splitlines()):
        messages = [{"role": "user", "content": row["prompt"]}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        params = SamplingParams(temperature=0, max_tokens=max_tokens)
        salt = {"cache_salt": "secret"} if name.startswith("salted") else {}
        engine.add_request(row["id"], {"prompt": text, **salt}, params)
    turn = 0
    while engine.has_unfinished_requests():
        for result in engine.step():
            outputs[result.request_id] = list(result.outputs[0].token_ids)
            steps[result.request_id] += 1
        if (turn := turn + 1) == 2 and name == "disturbed":
            engine.abort_request(["chat"])
            assert engine.reset_prefix_cache(reset_running_requests=True)
    engine.step()  # the worker hears of the last requests' end
    return {"outputs": outputs, "steps": steps}


def watch(proposer, accepted):
    """Note how many tokens of each draft were accepted, by its source."""
    observe, propose, sources = proposer.observe, proposer.propose, {}

    def observed(emitted):
        for slot, tokens in emitted.items():
            request = proposer.rows[slot].request
            if request in sources and request.generated + len(tokens) < request.budget:
                accepted.setdefault(sources.pop(request), []).append(len(tokens) - 1)
        observe(emitted)

    def proposed(slots):
        chains = propose(slots)
        for slot in slots:
            sources[proposer.rows[slot].request] = "cache" if slot in chains else "drafter"
        return chains

    proposer.observe, proposer.propose = observed, proposed


def main(report, max_tokens, config, *rounds):
    llm = LLM(
        MODEL,
        speculative_config=json.loads(config),
        dtype="float32",
        max_model_len=384,
        max_num_seqs=4,
        max_num_batched_tokens=384,  # less than the prompts together, so one prefill is chunked
        kv_cache_memory_bytes=2**28,
        enforce_eager=True,
        disable_log_stats=False,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
    )
    [speculator] = llm.collective_rpc(lambda worker: worker.model_runner.speculator)
    proposer, accepted, results = getattr(speculator, "proposer", None), {}, {}
    if proposer:
        watch(proposer, accepted)
    for name in rounds:
        results[name] = decode(llm, name, int(max_tokens)) | {"accepted": dict(accepted)}
        accepted.clear()
    results["left"] = proposer and len(proposer.rows)
    results["imported"] = "hf_hybrid_spec" in sys.modules
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    results["preemptions"] = counts["vllm:num_preemptions"]
    Path(report).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
