"""The hooks that vLLM's model runner calls: from its tensors to the Proposer, and back.

These classes go before one of vLLM's own speculators in the bases. They do not import vLLM.
"""

from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.vllm_plugin.options import Options
from hf_hybrid_spec.vllm_plugin.proposer import Chain, Proposer
from hf_hybrid_spec.vllm_plugin.salts import salt_of


class _Hooks:
    draft_token_confidence_probs: Tensor  # [requests, width], in the order of the batch
    _has_drafter: bool

    def __init__(self, vllm_config: Any, req_states: Any, tokenizer: Any) -> None:
        self._states, self._tokenizer = req_states, tokenizer
        spec = vllm_config.speculative_config
        self._options = Options.of(spec.speculator_options, self._has_drafter)
        self._width = spec.num_speculative_tokens
        self.reset_state()

    def reset_state(self) -> None:
        """Start afresh. vLLM calls this after its warm-up, which must not stay in the history."""
        sizes = self._width, self._states.max_num_reqs, self._states.vocab_size
        self.proposer = Proposer(self._options, *sizes, self._tokenizer)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        if (params := new_req_data.sampling_params) is not None:
            stops = {params.eos_token_id, *(params.stop_token_ids or ())}
            tokens, length = new_req_data.prefill_token_ids, new_req_data.prompt_len
            salt = salt_of(new_req_data)
            self.proposer.add(req_index, tokens, length, params.max_tokens, stops, salt)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for name in sorted(finished_req_ids):  # every rank must build the same history
            slot = self._states.req_id_to_index.get(name)
            if slot in self.proposer.rows:
                self.proposer.finish(slot)
        self.proposer.keep_only(self._states.index_to_req_id.keys())

    def _chains(self, batch: Any, num_sampled: Tensor, wanted: bool) -> dict[int, Chain | None]:
        """The chain of each row that is past its prefill, or None to leave it to the drafter."""
        slots = batch.idx_mapping.long()
        ids = self._states.all_token_ids.gpu
        starts = self._states.total_len.gpu[slots] - num_sampled
        places = starts[:, None] + torch.arange(self._width + 1, device=slots.device)
        newest = ids[slots[:, None], places.clamp(max=ids.shape[1] - 1)]
        # This is the step's one wait for the device.
        rows = torch.column_stack([slots, num_sampled, newest]).tolist()
        emitted = {slot: tokens[:count] for slot, count, *tokens in rows if count}
        self.proposer.keep_only(self._states.index_to_req_id.keys())  # no hook tells of preemption
        self.proposer.observe(emitted)
        chains = self.proposer.propose(emitted) if wanted else {}
        return {row: chains.get(slot) for row, (slot, count, *_) in enumerate(rows) if count}

    def _write(self, chains: dict[int, Chain | None], drafts: Tensor) -> Tensor:
        from_cache = {row: chain for row, chain in chains.items() if chain is not None}
        if from_cache:
            rows = list(from_cache)
            drafts[rows] = drafts.new_tensor([chain.tokens for chain in from_cache.values()])
            confidences = self.draft_token_confidence_probs
            confidences[rows] = confidences.new_tensor(
                [chain.confidences for chain in from_cache.values()]
            )
        return drafts


class CacheOnly(_Hooks):
    _has_drafter = False

    def __init__(self, vllm_config: Any, req_states: Any, tokenizer: Any) -> None:
        super().__init__(vllm_config, req_states, tokenizer)
        spec = vllm_config.speculative_config
        shape = req_states.max_num_reqs, self._width
        self.enable_adaptive_verification = spec.enable_adaptive_verification
        self.draft_token_confidence_probs = torch.zeros(shape, device=req_states.device)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        pass

    def capture(self) -> None:
        pass

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        confidences = self.draft_token_confidence_probs[: input_batch.num_reqs].zero_()
        drafts = torch.zeros_like(confidences, dtype=torch.int64)
        if kwargs.get("dummy_run"):
            return drafts
        wanted = kwargs.get("num_speculative_tokens") != 0
        return self._write(self._chains(input_batch, _num_sampled(*args, **kwargs), wanted), drafts)


class CacheOrDrafter(_Hooks):
    """The drafter reads every step's tokens, so its KV cache is ready whenever its turn comes."""

    _has_drafter = True

    def __init__(self, vllm_config: Any, req_states: Any, tokenizer: Any) -> None:
        super().__init__(vllm_config, req_states, tokenizer)
        self._may_rest = vllm_config.parallel_config.data_parallel_size == 1  # ranks draft in step
        size, device = req_states.max_num_reqs, req_states.device
        self._from_drafter = torch.ones(size, dtype=torch.bool, device=device)  # by slot

    @property
    def _drafter(self) -> Any:
        return super()

    @torch.inference_mode()
    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("dummy_run"):
            return self._drafter.propose(input_batch, *args, **kwargs)
        wanted = kwargs.get("num_speculative_tokens") != 0
        chains = self._chains(input_batch, _num_sampled(*args, **kwargs), wanted)
        if self._may_rest and chains and all(chains.values()):
            kwargs["num_speculative_tokens"] = 0
        # It may be one token wide, and has -1 where the drafter rested.
        drafts = self._drafter.propose(input_batch, *args, **kwargs).expand(-1, self._width)
        flags = [chains.get(row) is None for row in range(input_batch.num_reqs)]
        self._from_drafter[input_batch.idx_mapping] = self._from_drafter.new_tensor(flags)
        return self._write(chains, drafts.clamp(min=0))

    def observe_verification(
        self, idx_mapping: Tensor, num_sampled: Tensor, num_rejected: Tensor
    ) -> None:
        """vLLM fits the drafter's confidences to these counts, so the cache's are left out."""
        from_drafter = self._from_drafter[idx_mapping]
        self._drafter.observe_verification(
            idx_mapping, num_sampled * from_drafter, num_rejected * from_drafter
        )


def _num_sampled(*args: Any, **kwargs: Any) -> Tensor:
    """Pick `num_sampled` from the arguments of `propose` that follow the batch."""
    return kwargs["num_sampled"] if "num_sampled" in kwargs else args[4]
