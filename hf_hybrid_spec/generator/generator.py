"""The candidate generators that users pass to generate()."""

import copy
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

import torch
from torch import Tensor

from hf_hybrid_spec.engine.stats import GenerationStats
from hf_hybrid_spec.generator import saving
from hf_hybrid_spec.generator.arguments import (
    check_drafting,
    check_switch,
    resolve_history,
    resolve_models,
    resolve_predictor,
    resolve_prefix_cache,
    resolve_sources,
    resolve_state_dir,
)
from hf_hybrid_spec.generator.standalone import Standalone
from hf_hybrid_spec.policy.context import PolicyConfig
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import MODEL, SELF, SUFFIX
from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor
from hf_hybrid_spec.policy.sources.history import History
from hf_hybrid_spec.policy.speculator import PolicyFactory, Speculator
from hf_hybrid_spec.session.setup import Setup
from hf_hybrid_spec.session.tally import Record, Tally
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.storage.files import PathLike
from hf_hybrid_spec.target.compat import CandidateGenerator


class _ThreadRequest(threading.local):
    standalone: Standalone | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _ThreadRequest, ()


class HybridCandidateGenerator(CandidateGenerator):
    """Makes `model.generate()` faster without changing its output.

    Pass it as `candidate_generator=` or `assistant_model=`, or `attach` it. Keep it between calls,
    because it learns from them. Threads and models may share one.

    Args:
        assistant_model: A small language model, an `Eagle3Head`, a DFlash drafter or a Gemma 4
            assistant; the Hub id or folder of any drafter; "auto" for the best published one; or
            "mtp" for the target's own MTP layers. Those draft by default if they are on disk.
        companion_model: A small model that judges how much of each draft is worth verifying,
            or "quantized" for a quantized copy of `assistant_model`.
        assistant_early_exit: Draft with this many of the target's own first layers instead.
        predictor: A `PayoffPredictor`, or its Hub id or folder. The default ships in the package.
        tokenizer: The target's. By default it is looked for where the target was loaded from.
        history: A `History` of earlier outputs. By default a new one; `False` for none.
        sources: Some of "suffix", "recycled", "model" and "self". By default all that are
            available. "self" is a 4-bit copy of the target, on a CPU. By default it is made once
            enough new text has been written to repay it, and if named here, at once.
        policy: "goodput" weighs every proposal against the cost of a pass. "threshold" is the rule
            of Hybrid Verified Decoding, and "score" that of SuffixDecoding.
        threshold: The predicted accepted length from which "threshold" prefers the cache's draft
            to a drafter's.
        cost: Tokens in a pass to relative time, such as `{1: 1.0, 8: 1.7, 64: 9.0}`. By default it
            is measured. With a fixed one, the draft model counts as free and runs repeat exactly.
        max_draft_tokens: The most drafted tokens in one pass, for one row.
        fast_linear: Whether our own kernels may stand in for the model's layers.
        prefix_cache: The most bytes of keys and values to keep for later prompts that begin the
            same; a share of the free memory, such as 0.5; or `False`. By default it is 0.1, and
            `False` if `history=False`.
        state_dir: A folder that keeps the history, prompts' keys and values, measured costs and
            the 4-bit copy for later processes. It will hold users' text. By default nothing is
            written to disk.
        trust_custom_code: Whether to draft although the model has forward hooks or forward
            functions of yours. They must then treat all tokens of a pass alike. By default such a
            call decodes plainly.
    """

    _chooses_sources = False  # whether the constructor fixes `sources` itself

    def __init__(
        self,
        assistant_model: Any = None,
        *,
        companion_model: Any = None,
        assistant_early_exit: int | None = None,
        predictor: PayoffPredictor | PathLike | None = None,
        tokenizer: Any = None,
        history: History | bool | None = None,
        sources: Iterable[str] | None = None,
        policy: str = "goodput",
        threshold: float = 6,
        cost: Mapping[int, float] | None = None,
        max_draft_tokens: int = 64,
        fast_linear: bool = True,
        prefix_cache: float | bool | None = None,
        state_dir: PathLike | None = None,
        trust_custom_code: bool = False,
    ) -> None:
        self._thread, self._tally = _ThreadRequest(), Tally()
        drafts = assistant_model is not None or assistant_early_exit is not None
        choices = PolicyConfig(
            sources=resolve_sources(sources, drafts),
            policy=policy,
            threshold=threshold,
            cost=None if cost is None else FixedCost(cost),
            max_draft_tokens=max_draft_tokens,
        )
        check_drafting(assistant_model, assistant_early_exit, tokenizer)
        check_switch("fast_linear", fast_linear)
        check_switch("trust_custom_code", trust_custom_code)
        speculator = Speculator(resolve_predictor(predictor), resolve_history(history))
        prefixes = resolve_prefix_cache(prefix_cache, speculator.history is not None)
        warm = resolve_state_dir(state_dir, speculator.history)
        # Last, so that a mistake in another argument is not reported after a download.
        models = resolve_models(assistant_model, companion_model, choices)
        self._setup = Setup(
            choices,
            speculator,
            prefixes,
            tokenizer,
            fast_linear,
            assistant_early_exit,
            trusts_custom_code=trust_custom_code,
            names_self=sources is not None and SELF in choices.sources,
            warm=warm,
            finds_drafter=sources is None,
            **models,
        )

    @classmethod
    def from_pretrained(cls, name_or_path: PathLike, **options: Any) -> Self:
        """Load from a folder or the Hub: `revision`, `token`, `cache_dir`, `local_files_only`.

        Other options go to the constructor, and win over the saved ones. Models are not saved,
        so pass `assistant_model` and `companion_model` again.
        """
        download = {k: options.pop(k) for k in hub.Download.__annotations__ if k in options}
        saved, tables = saving.load(name_or_path, options, **download)
        if cls._chooses_sources:
            saved.pop("sources", None)
        generator = cls(**saved | options)
        generator._setup.companion_tables.update(tables)
        return generator

    def save_pretrained(self, folder: PathLike, *, include_history: bool = False) -> None:
        """Write settings, predictor and companion table. History holds users' text: ask for it."""
        saving.save(self._setup, Path(folder), include_history)

    def push_to_hub(
        self, repo_id: str, *, include_history: bool = False, **options: Unpack[hub.PushOptions]
    ) -> str:
        """Upload the same files: `revision`, `token`, `private`, `commit_message`."""
        return hub.push(repo_id, saving.files(self._setup, repo_id, include_history), **options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HybridCandidateGenerator":
        """Copies of a call's arguments share the generator, as threads do."""
        return self

    @property
    def history(self) -> History | None:
        """The earlier outputs, to warm, clear or share; None if they are switched off."""
        return self._setup.speculator.history

    @property
    def last_stats(self) -> GenerationStats | None:
        """The record of this thread's last call, or of a later one that another thread streamed."""
        return self._tally.last()

    @property
    def total_stats(self) -> GenerationStats:
        """The sums over all calls so far, in all threads."""
        return self._tally.total()

    @property
    def num_drafting_tokens(self) -> int:
        """The longest draft, which Transformers' own assisted loop asks for."""
        return self._setup.policy.max_draft_tokens

    @torch.no_grad()
    def get_candidates(self, input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        """`input_ids` [1, length] followed by one chain of drafted tokens, which may be empty.

        A new request begins wherever the ids do not extend the last ones of this thread.
        """
        if input_ids.ndim != 2 or input_ids.shape[0] != 1 or not input_ids.shape[1]:
            raise ValueError(
                f"`input_ids` must have the shape [1, length], not {list(input_ids.shape)}. "
                "For a batch, pass the generator to generate()."
            )
        ids = input_ids[0].tolist()
        request, self._thread.standalone = self._thread.standalone, None  # lost if this raises
        if request is None or not request.is_extended_by(ids):
            if request is not None:
                request.finish()
            request = Standalone(self._setup, ids, request)
        draft = input_ids.new_tensor([request.propose(ids)])
        self._thread.standalone = request
        return torch.cat([input_ids, draft], 1), None

    def update_candidate_strategy(
        self, input_ids: Tensor, scores: Tensor | None, num_matches: int
    ) -> None:
        """Learn from the ids after verification, and the target's scores [1, draft + 1, vocab]."""
        request, ids = self._thread.standalone, input_ids[0].tolist()
        if request is not None and request.is_extended_by(ids):
            request.observe(ids, scores)


class SuffixCandidateGenerator(HybridCandidateGenerator):
    """Drafts from the suffix cache alone. It takes `HybridCandidateGenerator`'s other options."""

    _chooses_sources = True

    def __init__(self, **options: Any) -> None:
        super().__init__(None, sources=[SUFFIX], **options)


class ModelCandidateGenerator(HybridCandidateGenerator):
    """Drafts from a draft model alone. It takes `HybridCandidateGenerator`'s other options."""

    _chooses_sources = True

    def __init__(self, assistant_model: Any = None, **options: Any) -> None:
        super().__init__(assistant_model, sources=[MODEL], **{"history": False, **options})


def is_driven_directly(generator: Any) -> bool:
    """Whether our loop may bypass the two methods: nothing has overridden them."""
    return isinstance(generator, HybridCandidateGenerator) and all(
        getattr(getattr(generator, name), "__func__", None) is vars(HybridCandidateGenerator)[name]
        for name in ("get_candidates", "update_candidate_strategy")
    )


def setup_of(generator: HybridCandidateGenerator) -> Setup:
    return generator._setup


def with_policy(
    generator: HybridCandidateGenerator, factory: PolicyFactory
) -> HybridCandidateGenerator:
    """A generator like this one, whose policies `factory` makes."""
    twin, setup = copy.copy(generator), setup_of(generator)
    twin._setup = replace(setup, speculator=replace(setup.speculator, factory=factory))
    return twin


def with_salt(generator: HybridCandidateGenerator, salt: str) -> HybridCandidateGenerator:
    """A generator like this one, with that salt's history and no prefix cache."""
    twin, setup = copy.copy(generator), setup_of(generator)
    speculator = replace(setup.speculator, history=setup.speculator.history_for(salt))
    twin._setup = replace(setup, speculator=speculator, prefixes=None, warm=None)
    return twin


def check_generator(generator: Any, argument: str) -> None:
    if not isinstance(generator, CandidateGenerator):
        given = generator if isinstance(generator, type) else f"a {type(generator).__name__}"
        raise TypeError(
            f"`{argument}` must be an instance of CandidateGenerator, not {given}. Pass "
            "HybridCandidateGenerator(), with any draft model as its `assistant_model`."
        )


def begin_call(generator: Any, streamed: bool = False) -> Record:
    """The call's record, which the caller closes."""
    end_call(generator)
    is_ours = isinstance(generator, HybridCandidateGenerator)
    return Record(generator._tally if is_ours else Tally(), streamed)


def end_call(generator: Any) -> None:
    """Finish the request that this thread drove through the two methods, if there is one."""
    if isinstance(generator, HybridCandidateGenerator):
        request, generator._thread.standalone = generator._thread.standalone, None
        if request is not None:
            request.finish()
