"""Which code is taken on trust. All other Python is traced, and all other native code bars compiling."""

import builtins
import collections
import functools
import inspect
import operator
import sys
import types
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

# What these do follows from their arguments, and they reach tensors only through the dispatcher.
_TRUSTED_MODULES = {
    *("abc", "collections.abc", "contextlib", "typing", "warnings", "_py_warnings", "importlib._bootstrap"),
    *("torch._VF", "torch._jit_internal", "torch._ops", "torch._tensor", "torch.amp.autocast_mode"),
    *("torch.autograd", "torch.autograd.function", "torch.autograd.grad_mode", "torch.autograd.graph"),
    *("torch.compiler", "torch.functional", "torch.nn.functional", "torch.nn.parameter", "torch.overrides"),
    *("torch.utils._contextlib", "torch.utils._device", "torch.utils._python_dispatch"),
    *("torch.utils._pytree", "rl_lightning.compiler.recording", "rl_lightning.compiler.tracing"),
    "rl_lightning.core.default_device",
}
# Trusted code may lean on these packages, but their layers and distributions are traced whoever calls them.
_SUPPORTING_PACKAGES = {*sys.stdlib_module_names, "numpy", "opt_einsum", "pyvers", "torch"}
_SUPPORTING_PACKAGES |= {"typing_extensions"}
_ALWAYS_TRACED = ("torch.nn.modules", "torch.nn.utils", "torch.distributions")
_LIBRARIES = {*_SUPPORTING_PACKAGES, "gymnasium", "rl_lightning", "tensordict"}
_LIBRARIES |= {"lightning", "lightning_fabric", "pytorch_lightning"}

CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(np.number, np.bool_, np.str_, np.dtype),
)
"""Nothing about one can change."""
COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    slice: ("start", "stop", "step"),
}
"""Where native types keep what they use, beside their `__dict__` and their contents."""
_TRANSPARENT = {
    *(*COLLECTIONS, *FIELDS, object, type, dict, collections.OrderedDict, int, float, str, torch.Size),
    *(types.FunctionType, types.ModuleType, types.SimpleNamespace, types.MappingProxyType, weakref.ref),
    *(np.ndarray, torch._C.TensorBase, torch._C._TensorMeta, torch._C._FunctionBase),
    *(types.GenericAlias, types.UnionType, operator.itemgetter),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    type(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
}

GENERATOR_STATE = {"seed", "manual_seed", "initial_seed", "get_state", "set_state", "clone_state"}
GENERATOR_STATE |= {"get_offset", "set_offset", "graphsafe_get_state", "graphsafe_set_state"}
"""A rerun draws from a generator of torch's as the Python would, unless that uses one of these methods."""

_IMPURE_BUILTINS = {"breakpoint", "compile", "dir", "eval", "exec", "globals", "input", "locals", "open"}
_IMPURE_BUILTINS |= {"print", "vars", "__import__", "getattr", "hasattr", "setattr", "delattr"}
_PURE_MODULES = {"math", "cmath", "itertools", "_operator", "_functools", "_bisect", "_heapq"}
_PURE_MODULES |= {f"torch._C.{name}" for name in ("_nn", "_linalg", "_special", "_fft", "_sparse", "_nested")}
_PURE_OTHERS = [
    *(warnings.warn, torch.finfo, torch.iinfo, torch.FloatTensor, torch.LongTensor, torch.BoolTensor),
    *(torch._C._has_torch_function, torch._C._has_torch_function_unary, torch._C._log_api_usage_once),
    *(torch._C._has_torch_function_variadic, torch._C._get_tracing_state, torch._C._is_tracing),
    *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_default_dtype),  # See `ambient_state`.
]


def ambient_state() -> tuple[Any, ...]:
    """The switches of torch's that decide which operations a piece of Python dispatches."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.get_default_dtype(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
    )


@functools.cache
def is_trusted(module: str) -> bool:
    is_tensordict = module.partition(".")[0] == "tensordict" and not module.startswith("tensordict.nn")
    return is_tensordict or module in _TRUSTED_MODULES


@functools.cache
def supports_trusted(module: str) -> bool:
    return module.partition(".")[0] in _SUPPORTING_PACKAGES and not module.startswith(_ALWAYS_TRACED)


def is_library(module: object) -> bool:
    """Whether code in the module of this name is ours or that of a package that we build on."""
    name = str(module)
    return name.partition(".")[0] in _LIBRARIES or name.startswith("namedtuple_")  # Its generated methods.


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The attributes and globals that it names, on any of its lines."""
    inner = (each for each in code.co_consts if type(each) is types.CodeType)
    return frozenset(code.co_names).union(*map(names_in, inner))


def may_run_users_code(holder: object, methods: Sequence[str]) -> bool:
    """Whether any of these methods is a user's, or any other of the holder's that they lead to."""
    pending, seen, namespaces = set(methods), set(methods), [vars(holder), *map(vars, type(holder).__mro__)]
    while pending:
        members = [namespace[name] for namespace in namespaces for name in namespace.keys() & pending]
        pending = set()
        for member in members:
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if callable(function) and not is_library(getattr(function, "__module__", "builtins")):
                return True
            if isinstance(function, types.FunctionType):
                pending |= names_in(inspect.unwrap(function).__code__) - seen
        seen |= pending
    return False


def hides_state(kind: type) -> bool:
    """Whether its instances keep something in native code, as a generator, an iterator or a file does."""
    return any(
        _is_native(base) and base not in _TRANSPARENT and not is_trusted(str(base.__module__))
        for base in kind.__mro__
    )


def makes_pure_objects(kind: type) -> bool:
    """Whether a loss may make one and use it up, as it does a `zip`."""
    is_listed = kind.__module__ in ("builtins", "itertools") or any(kind is each for each in _PURE_OTHERS)
    return is_listed or issubclass(kind, (*CONSTANTS, Exception)) or _is_numpys(kind) or not hides_state(kind)


def is_pure_native(function: Any) -> bool:
    """Whether it is a native function whose result follows from its arguments."""
    if isinstance(function, np.ufunc | type(np.sum)):
        return True
    if isinstance(function, types.MethodDescriptorType | types.ClassMethodDescriptorType):
        return not hides_state(function.__objclass__)
    if not isinstance(function, types.BuiltinFunctionType):
        return function is torch._C._VariableFunctions
    if function.__self__ is builtins:
        return function.__name__ not in _IMPURE_BUILTINS
    return (
        function.__module__ in _PURE_MODULES
        or function.__qualname__.startswith("_VariableFunctionsClass.")  # torch's operators.
        or (_is_numpys(function) and function.__name__ != "fromfile")
        or function in _PURE_OTHERS
    )


def _is_numpys(value: Any) -> bool:
    module = str(value.__module__)
    return module.partition(".")[0] == "numpy" and not module.startswith("numpy.random")


def _is_native(kind: type) -> bool:
    is_static = not kind.__flags__ & 1 << 9  # Py_TPFLAGS_HEAPTYPE
    return is_static or any(
        (type(member) in _NATIVE_METHODS and member.__objclass__ is kind)
        or (type(member) is types.BuiltinFunctionType and member.__self__ is kind)
        for member in vars(kind).values()
    )


_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
