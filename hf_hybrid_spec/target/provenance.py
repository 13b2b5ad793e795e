"""Finding out who wrote the code that plain decoding would run.

The fused decoder, our tree masks and reused keys all stand in for the model's own code, so they are
right only if that code is what we take it for. This module reads it without running it: from each
module's `forward` and from Transformers' decoding loop, it follows every name to the function that
the name stands for now. A function that does not come from a known library is foreign, and so is a
forward hook that no such library has installed.
"""

import functools
import inspect
import operator
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from xxhash import xxh3_128_hexdigest

from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.hooks import forward_hooks
from hf_hybrid_spec.target.patches import unpatched
from hf_hybrid_spec.target.trainers import inside_trls_forward

REMOTE = "transformers_modules"  # where `trust_remote_code` puts a repository's own code
# Names are followed through these. Of other libraries, only the function that is named is checked.
FOLLOWED = {"transformers", REMOTE, "kernels", "peft", "accelerate"}
TRUSTED = {
    *FOLLOWED,
    *("torch", "numpy", "einops", "huggingface_hub", "packaging", "typing_extensions", "timm"),
    *("bitsandbytes", "optimum", "torchao", "compressed_tensors", "triton", "safetensors"),
    *("flash_attn", "fla", "causal_conv1d", "mamba_ssm", "hf_hybrid_spec"),
    *(sys.stdlib_module_names - {"unittest"}),  # a mock is the user's
}
_FORWARD = ("__call__", "forward")
# The hooks of these move, quantize or record, and do the same for a token in any pass.
_HOOK_LIBRARIES = {
    *("torch", "transformers", "accelerate", REMOTE),
    *("optimum", "bitsandbytes", "torchao", "compressed_tensors"),
}
# PEFT's other hooks keep state, or choose an adapter by a token's row or column in the pass.
_PEFT_HOOKS = {"make_inputs_require_grad"}


@dataclass(frozen=True)
class Provenance:
    """The code of one model, as it is now."""

    key: Hashable  # changes when any of the code does
    foreign: str | None  # the first foreign function or hook of a pass, in words for a message
    foreign_loop: frozenset[str]  # the names of those that only run between the passes
    is_remote: bool
    names: frozenset[str]  # every attribute that the code of a pass mentions
    is_current: Callable[[], bool]  # whether all names still stand for the same functions

    @property
    def any_foreign(self) -> str | None:
        """The first foreign code of a pass or of the decoding loop, in words for a message."""
        return self.foreign or min((f"`{name}`" for name in self.foreign_loop), default=None)


def provenance_of(model: Any) -> Provenance:
    modules = list(model.modules())
    configs = (vars(module).get("config") for module in modules)
    kinds = tuple(dict.fromkeys(map(type, modules)))
    attention = set(map(compat.attention, configs))
    subject = kinds, tuple(sorted(filter(None, attention)))
    walk = _walk(*subject)
    if not walk.is_current():
        _walk.cache_clear()
        walk = _walk(*subject)
    # An instance's own attributes hide the methods of its class.
    key: list[Hashable] = [walk.key]
    foreign = list(walk.foreign)
    in_loop = set(walk.foreign_loop)
    mentioned = walk.names | walk.loop_names
    for module in modules:
        for name in sorted(vars(module).keys() & mentioned):
            value = vars(module)[name]
            if callable(value) and not isinstance(value, nn.Module | type):
                key.append((name, *map(_identity, _layers(value))))
                if is_foreign(value) and name in walk.names:
                    foreign.append(f"{type(module).__name__}.{name}")
                elif is_foreign(value) and module is model:
                    in_loop.add(name)
    first = f"`{foreign[0]}`" if foreign else _foreign_hook(model)
    return Provenance(
        tuple(key), first, frozenset(in_loop), walk.is_remote, walk.names, walk.is_current
    )


def _foreign_hook(model: Any) -> str | None:
    for place, hook in forward_hooks(model):
        for layer in _layers(hook):
            name = getattr(layer, "__name__", type(layer).__name__)
            library = library_of(layer)
            if not (library in _HOOK_LIBRARIES or (library == "peft" and name in _PEFT_HOOKS)):
                return f"the hook `{name}` on {place}"
    return None


def is_foreign(value: Any) -> bool:
    """Whether a callable, or anything that it wraps, comes from outside the known libraries."""
    return any(library_of(layer) not in TRUSTED for layer in _layers(value))


def library_of(value: Any) -> str:
    """The top-level package that defines a function, a class or an object's class."""
    if isinstance(value, FunctionType):
        # `functools.wraps` copies a function's `__module__`, but not its globals.
        home = value.__globals__.get("__name__")
    else:
        home = (value if isinstance(value, type) else type(value)).__module__
    return str(home).partition(".")[0]


def _layers(value: Any) -> Iterator[Any]:
    """A callable, and each one inside it: under a decorator, a partial or a method."""
    value = unpatched(value)
    if isinstance(value, MethodType | staticmethod | classmethod):
        inner: list[Any] = [value.__func__]
    elif isinstance(value, property):
        inner = [value.fget]
    elif isinstance(value, functools.partial):
        given = *value.args, *value.keywords.values(), vars(value).get("__wrapped__")
        inner = [value.func]
        inner += [argument for argument in given if isinstance(argument, FunctionType | MethodType)]
    elif (original := inside_trls_forward(value)) is not None:
        inner = [original]
    else:
        yield value
        attributes = {} if isinstance(value, type) else getattr(value, "__dict__", {})
        inner = [attributes.get("__wrapped__")]
    for wrapped in inner:
        if wrapped is not None:
            yield from _layers(wrapped)


def _identity(value: Any) -> Hashable:
    code = getattr(value, "__code__", None)
    if isinstance(code, CodeType):
        return code.co_qualname, _digest_of(code)
    return library_of(value), str(getattr(value, "__name__", type(value).__name__))


@functools.cache
def _digest_of(code: CodeType) -> str:
    """A hash of the code that, unlike `hash`, is the same in every process."""
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constant = _digest_of(constant)
        elif isinstance(constant, frozenset):  # its order differs between processes
            constant = sorted(map(repr, constant))
        constants.append(constant)
    return xxh3_128_hexdigest(repr((code.co_code, code.co_names, constants)).encode())


@functools.cache
def _names_in(code: CodeType) -> frozenset[str]:
    """The names that the code mentions. Strings count, since they may be given to `getattr`."""
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    strings = (part for part in code.co_consts if isinstance(part, str) and part.isidentifier())
    return frozenset(code.co_names).union(strings, *inner)


class _Walk:
    """All that is reached from these classes of modules, of which the model's is the first."""

    def __init__(self, kinds: tuple[type, ...], attention: tuple[str, ...]) -> None:
        self._bindings: dict[tuple[int, str], tuple[Callable[[str], Any], str, Any]] = {}
        self._seen: dict[tuple[int, type | None], Any] = {}
        self._found: list[str] = []  # the labels of foreign code
        self._names: set[str] = set()
        self._code: list[Hashable] = []
        self.is_remote = False
        for kind in kinds:
            for name in _FORWARD:
                self._method(kind, name)
        for registry in compat.attention_registries():
            for name in attention:
                self._bind(registry, name, f'the attention "{name}"', None)
        self.foreign = self._found
        in_forward = self._names
        # The decoding loop is walked second, and what it reaches is recorded apart.
        self._found = []
        self._names = set(compat.LOOP_METHODS)
        for name in compat.LOOP_METHODS:
            self._method(kinds[0], name)
        self.foreign_loop = {label.rpartition(".")[2] for label in self._found}
        self.loop_names = frozenset(self._names - in_forward - set(_FORWARD))
        self.names = frozenset({*in_forward, *_FORWARD})
        self.key = xxh3_128_hexdigest(repr(self._code).encode())
        self._getters, self._keys, self._values = zip(*self._bindings.values(), strict=True)

    def is_current(self) -> bool:
        now = map(operator.call, self._getters, self._keys)
        if all(map(operator.is_, now, self._values)):
            return True
        now = map(unpatched, map(operator.call, self._getters, self._keys))
        return all(map(operator.is_, now, self._values))  # another call may have a patch on one

    def _method(self, kind: type, name: str) -> None:
        """Binds the method in every base, since an override may call the one that it hides."""
        for base in kind.__mro__[:-1]:
            self._bind(vars(base), name, f"{base.__name__}.{name}", kind, id(base))

    def _bind(
        self, space: Mapping[str, Any], name: str, label: str, kind: type | None, owner: int = 0
    ) -> None:
        """Note what `name` stands for, and go on from there. `kind` is the class of `self`."""
        value = unpatched(space.get(name))
        is_code = callable(value) or isinstance(value, property | classmethod)
        if is_code or name in (*_FORWARD, *compat.LOOP_METHODS) or not isinstance(space, dict):
            self._bindings[owner or id(space), name] = space.get, name, value
        if is_code:
            if _is_misnamed(space, name, value):
                self._found.append(label)
            self._visit(value, label, kind)

    def _visit(self, value: Any, label: str, kind: type | None) -> None:
        for layer in _layers(value):
            if (id(layer), kind) in self._seen:
                continue
            self._seen[id(layer), kind] = layer
            self._code.append(_identity(layer))
            library = library_of(layer)
            self.is_remote |= library == REMOTE
            if library not in TRUSTED:
                self._found.append(label)
            elif isinstance(layer, FunctionType):
                is_forward = kind is not None and label.endswith(".forward")
                if library in FOLLOWED or is_forward:
                    self._follow(layer, label, kind)
            elif isinstance(layer, nn.Module):  # `kernels` makes modules of some functions
                self._method(type(layer), "forward")
            elif isinstance(layer, type) and layer.__module__ == compat.CACHE_MODULE:
                for name in compat.CACHE_METHODS:
                    self._method(layer, name)

    def _follow(self, function: FunctionType, label: str, kind: type | None) -> None:
        names = _names_in(function.__code__)
        self._names |= names
        spaces = [function.__globals__]
        for space in spaces:  # from the globals on to `nn`, and from there to `functional`
            for name in sorted(space.keys() & names):
                value = space[name]
                if not isinstance(value, ModuleType):
                    self._bind(space, name, name, None)
                elif value.__name__.partition(".")[0] in ("torch", *FOLLOWED):
                    is_new = all(vars(value) is not listed for listed in spaces)
                    if is_new:
                        spaces.append(vars(value))
        for name in sorted(names):
            if kind is not None and any(name in vars(base) for base in kind.__mro__[:-1]):
                self._method(kind, name)
        if library_of(function) not in FOLLOWED:
            return
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that is not yet assigned
                if isinstance(cell.cell_contents, FunctionType):
                    self._visit(cell.cell_contents, label, kind)


_walk = functools.lru_cache(maxsize=64)(_Walk)


def _is_misnamed(space: Mapping[str, Any], name: str, value: Any) -> bool:
    """Whether a function of Transformers has been replaced by another from a known library."""
    home = space.get("__name__") if isinstance(space, dict) else None
    if not str(home).startswith("transformers.") or isinstance(value, nn.Module):
        return False
    if getattr(value, "__name__", None) == name:
        return False
    try:
        source = inspect.getsource(sys.modules[str(home)])
    except (KeyError, OSError):
        return False
    return re.search(rf"\bas {name}\b|^\s*(\w+, )*{name}\b[\w, ]*(:.*)? =", source, re.M) is None
