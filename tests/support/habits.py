"""What users' code does: how it holds a number, what it does on the side, and what callbacks change."""

# ruff: noqa: F401 (the source below uses them)
import array
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import json
import math
import operator
import os
import pickle
import random
import sys
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint


@dataclasses.dataclass
class Settings:
    gain: float = 1.0


class Slotted:
    __slots__ = ("gain",)


class Level(enum.Enum):
    ONE, TWO, THREE = 1.0, 2.0, 3.0


class Delegating:
    def __init__(self):
        self.__dict__["inner"] = {}

    def __getattr__(self, name):
        return self.inner[name]


class Numberlike:
    def __float__(self):
        return self.hidden


Pair = collections.namedtuple("Pair", "gain other")


def held(start, read, write):
    """A way to hold 1.0, 2.0 or 3.0, from source, so that each use has its own globals and classes."""

    def make():
        space = globals() | {"__name__": "users_script"}
        source = f"{start}\ndef read():\n return {read}\ndef write(value):\n global x\n {write}"
        exec(source, space)
        space["write"](1.0)
        return space["read"], space["write"]

    return make


PLAIN = "x = Settings()"
ASSIGN = "x.gain = value"
CLOSURE = """
def enclose():
    gain = 1.0
    def change(value):
        nonlocal gain
        gain = value
    return (lambda: gain), change
x, change = enclose()
"""
GUARDED = {
    "global": held("", "x", "x = value"),
    "global of another module": held("x = types.ModuleType('config')", "x.gain", ASSIGN),
    "dataclass": held(PLAIN, "x.gain", ASSIGN),
    "nested": held(
        "x = types.SimpleNamespace(a=[{'b': Settings()}])", "x.a[0]['b'].gain", "x.a[0]['b'].gain = value"
    ),
    "slots": held("x = Slotted()", "x.gain", ASSIGN),
    "named tuple": held("", "x.gain", "x = Pair(value, 0)"),
    "enum": held("", "x.value", "x = Level(value)"),
    "array": held("x = np.zeros(3)", "float(x[1])", "x[1] = value"),
    "array as a tensor": held("x = np.zeros((), np.float32)", "torch.from_numpy(x)", "x[...] = value"),
    "array copied to a tensor": held("x = np.zeros(2)", "torch.tensor(x).float().mean()", "x[:] = value"),
    "closure": held(CLOSURE, "x()", "change(value)"),
    "default argument": held("def x(gain=0): return gain", "x()", "x.__defaults__ = (value,)"),
    "attribute of a function": held("def x(): pass", "x.gain", ASSIGN),
    "attribute of a class": held("class A: pass\nclass B(A): pass\nx = B()", "x.gain", "A.gain = value"),
    "shadowed attribute": held(
        "class A: gain = 1.0\nx = A()",
        "x.gain",
        "vars(x).clear() if value == 1 else setattr(x, 'gain', value)",
    ),
    "class": held(
        "kinds = {k: type('A', (), {'gain': k}) for k in (1., 2., 3.)}\nx = kinds[1]()",
        "x.gain",
        "x.__class__ = kinds[value]",
    ),
    "property": held("class A: gain = property(lambda self: self.own)\nx = A()", "x.gain", "x.own = value"),
    "callable": held("", "x()", "x = lambda: value"),
    "native callable": held("", "x([1.0, 2.0])", "x = {1: min, 2: max, 3: sum}[value]"),
    "method": held("class A: pass\nx = A()", "x.get()", "A.get = lambda self: value"),
    "partial": held("x = functools.partial(lambda gain: gain)", "x()", "x.keywords['gain'] = value"),
    "operator": held("x = Numberlike()", "float(x)", "x.hidden = value"),
    "computed name": held(PLAIN, "getattr(x, 'ga' + str('in'))", ASSIGN),
    "absent attribute": held(
        "x = Settings()",
        "getattr(x, 'late', 1.0)",
        "vars(x).pop('late', 0) if value == 1 else setattr(x, 'late', value)",
    ),
    "absent key": held("x = {}", "x.get('late', 1.0)", "x.clear() if value == 1 else x.update(late=value)"),
    "set": held("x = set()", "1.0 + (2 in x) + 2 * (3 in x)", "x.clear(); x.add(value)"),
    "deque": held("x = collections.deque(maxlen=1)", "x[0]", "x.append(value)"),
    "view of a dict": held("inner = {}\nx = types.MappingProxyType(inner)", "x['a']", "inner['a'] = value"),
    "weak reference": held("kept = Settings()\nx = weakref.ref(kept)", "x().gain", "kept.gain = value"),
    "delegated": held("x = Delegating()", "x.gain", "x.inner['gain'] = value"),
    "tensor": held("", "x", "x = torch.tensor(value)"),
    "tensor in place": held("x = torch.zeros(())", "x", "x.fill_(value)"),
    "data of a tensor": held("x = torch.zeros(())", "x", "x.data = torch.tensor(value)"),
    "shape of a tensor": held("x = torch.zeros(1)", "len(x)", "x.data = torch.zeros(int(value))"),
    "TensorDict": held("x = TensorDict()", "x['a']", "x['a'] = torch.tensor(value)"),
    "attribute of a layer": held("x = nn.LeakyReLU()", "-x(-torch.ones(()))", "x.negative_slope = value"),
    "distribution": held("x = torch.distributions.Normal(0.0, 1.0)", "x.mean", "x.loc = torch.tensor(value)"),
}
"""Code that reads these is replayed."""
HIDDEN = {
    "environment": held("", "float(os.environ['HABIT'])", "os.environ['HABIT'] = str(value)"),
    "file": held("x = Path('gain')", "float(x.read_text())", "x.write_text(str(value))"),
    "context variable": held("x = contextvars.ContextVar('x')", "x.get()", "x.set(value)"),
    "thread-local": held("x = threading.local()", "x.gain", ASSIGN),
    "cache": held("n = [0]\nx = functools.cache(lambda: n[0])", "x()", "n[0] = value; x.cache_clear()"),
    "bytes": held("x = bytearray(1)", "x[0]", "x[0] = int(value)"),
    "native array": held("x = array.array('d', [0])", "x[0]", "x[0] = value"),
    "weak proxy": held("kept = Settings()\nx = weakref.proxy(kept)", "x.gain", ASSIGN),
    "vars": held(PLAIN, "sum(vars(x).values())", ASSIGN),
    "__dict__": held(PLAIN, "sum(x.__dict__.values())", ASSIGN),
    "globals": held("", "globals()['x']", "x = value"),
    "eval": held("", "eval('x')", "x = value"),
    "sys.modules": held("", "sys.modules['tests.support.habits'].Pair.late", "Pair.late = value"),
    "attrgetter": held(PLAIN, "operator.attrgetter('gain')(x)", ASSIGN),
    "format": held(PLAIN, "float('{0.gain}'.format(x))", ASSIGN),
    "repr": held("x = types.SimpleNamespace()", "float(repr(x)[-4:-1])", ASSIGN),
    "equality": held("x, y = (types.SimpleNamespace(gain=1.0) for _ in 'xy')", "1.0 + (x != y)", ASSIGN),
    "asdict": held(PLAIN, "dataclasses.asdict(x)['gain']", ASSIGN),
    "copy": held(PLAIN, "copy.deepcopy(x).gain", ASSIGN),
    "pickle": held(PLAIN, "pickle.loads(pickle.dumps(x)).gain", ASSIGN),
    "json": held("x = {}", "float(json.dumps(x)[-4:-1])", "x['a'] = value"),
    "item": held("x = torch.zeros(())", "x.item()", "x.fill_(value)"),
    "branch": held("x = torch.zeros(())", "(2.0 if x > 1 else 1.0)", "x.fill_(value)"),
    "tolist": held("x = torch.zeros(1)", "x.tolist()[0]", "x.fill_(value)"),
    "math": held("x = torch.zeros(())", "math.sqrt(x)", "x.fill_(value)"),
    "list of tensors": held("x = torch.zeros(2)", "torch.tensor([x[0], x[1]]).mean()", "x.fill_(value)"),
    "new_tensor": held("x = torch.zeros(2)", "x.new_tensor([x[0]]).mean()", "x.fill_(value)"),
    "tensor as a scalar": held("x = torch.zeros(())", "torch.full((), x)", "x.fill_(value)"),
    "tensor as a size": held("x = torch.tensor(0)", "torch.ones(x).sum()", "x.fill_(int(value))"),
    "tensor as a slice": held("x = torch.tensor(0)", "torch.ones(3)[:x].sum()", "x.fill_(int(value))"),
    "tensor as an index": held("x = torch.tensor(0)", "[0.0, 1.0, 2.0, 3.0][x]", "x.fill_(int(value))"),
    "mask": held("x = torch.zeros(())", "len(torch.ones(3)[torch.arange(3) < x])", "x.fill_(value)"),
    "through NumPy": held("x = torch.zeros(2)", "float(np.mean(np.asarray(x)))", "x.fill_(value)"),
}
"""Code that reads these may run eagerly."""


def effect(start, body):
    """Code that is run on a tensor `y`, and gives a tensor like it. What it leaves in `seen` is compared."""

    def make():
        space = globals() | {"__name__": "users_script", "seen": []}
        exec(f"{start}\ndef run(y):\n global x\n {body}", space)
        return space["run"], space["seen"]

    return make


SQUARE = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, y):
        context.save_for_backward(y)
        return y * y / 4
    @staticmethod
    def backward(context, gradient):
        {}
        return gradient * context.saved_tensors[0] / 2
"""
PURE_EFFECTS = {
    "dropout": effect("", "return functional.dropout(y, 0.3)"),
    "literal": effect("", "return y * torch.tensor(0.5).add_(1)"),
    "own generator": effect("x = torch.Generator().manual_seed(1)", "return y * torch.rand((), generator=x)"),
    "buffer": effect("seen.append(torch.zeros(()))", "seen[0].add_(y.detach().mean()); return y"),
    "batch norm, off and on": effect(
        "x = nn.BatchNorm1d(1); seen.append(x.running_mean)",
        "y = x(y.view(-1, 1)); x.eval(); z = x(y); x.train(); return z.view(-1)",
    ),
    "gradient hook": effect("", "y = y + 0; y.requires_grad and y.register_hook(lambda g: g / 2); return y"),
    "own derivative": effect(SQUARE.format(""), "return Square.apply(y)"),
    "distribution": effect("", "return torch.distributions.Normal(y, 0.1).rsample()"),
    "local state": effect("", "parts = {k: y * k for k in range(3)}; return sum(parts.values()) / 3"),
}
EFFECTS = {
    "counter": effect("x = 0", "x += 1; return y * (1 + (x % 7 == 0))"),
    "itertools.count": effect("x = itertools.count(1)", "return y * (1 + (next(x) % 7 == 0))"),
    "generator": effect("x = (n % 7 == 0 for n in range(1, 9999))", "return y * (1 + next(x))"),
    "counter in an array": effect("x = np.zeros(1)", "x[0] += 1; return y * (1 + bool(x[0] % 7 == 0))"),
    "toggle": effect("x = [True]", "x[0] = not x[0]; return y * (1 + x[0])"),
    "rotation": effect("x = collections.deque([1, 1, 1, 1, 2])", "x.rotate(); return y * x[0]"),
    "kept tensor": effect("seen.append(0)", "seen[0] = y.detach().mean(); return y"),
    "log": effect("", "seen.append(1); return y"),
    "log in backward": effect(SQUARE.format("seen.append(1)"), "return Square.apply(y)"),
    "value in backward": effect(
        SQUARE.format("gradient = gradient * gradient.abs().max().tolist()"), "return Square.apply(y)"
    ),
    "rebound average": effect("x = torch.zeros(())", "x = 0.9 * x + 0.1 * y.detach().mean(); return y - x"),
    "rebound buffer": effect("x = nn.BatchNorm1d(1)", "x.running_mean = x.running_mean + 1; return y"),
    "rebound data": effect("x = torch.zeros(())", "x.data = x.data + 0.01; return y - x"),
    "random": effect("", "return y * (1 + (random.random() > 0.8))"),
    "NumPy's random": effect("", "return y * (1 + (np.random.rand() > 0.8))"),
    "NumPy's generator": effect("x = np.random.default_rng(0)", "return y * (1 + (x.random() > 0.8))"),
    "reseeding": effect("", "torch.manual_seed(3); return y * torch.rand(())"),
    "reseeding a generator": effect(
        "x = torch.Generator()", "return y * torch.rand((), generator=x.manual_seed(3))"
    ),
    "restoring": effect(
        "", "state = torch.get_rng_state(); z = torch.rand(()); torch.set_rng_state(state); return y * z"
    ),
    "forking": effect("", "with torch.random.fork_rng([]): return y * torch.rand(())"),
    "recomputing": effect(
        "", "return checkpoint(lambda z: functional.dropout(z) * z, y, use_reentrant=False)"
    ),
}


# Changes from outside. Each takes a `World`.


def replace_layer(world):
    world.network[-1] = layer = nn.Linear(4, 1)
    world.optimizer.add_param_group({"params": list(layer.parameters())})


def replace_data(world):
    for weight in world.network.parameters():
        weight.data = 0.9 * weight.data


def replace_moment(world):
    for state in world.optimizer.state.values():
        state.update({name: 2 * value for name, value in state.items() if name != "step"})


def replace_optimizer(world):
    world.optimizer = world.update.optimizer = torch.optim.RMSprop(
        world.network.parameters(), 0.003, eps=1e-2
    )


def restart_one_weight(world):
    world.optimizer.state.pop(world.network[0].bias, None)


def remove_hooks(world):
    while world.hooks:
        world.hooks.pop().remove()


def hook(register):
    return lambda world: world.hooks.append(register(world))


def toggle_freezing(world):
    world.network[0].bias.requires_grad_(not world.network[0].bias.requires_grad)


def toggle_decay(world):
    group = world.optimizer.param_groups[0]
    group["weight_decay"] = 0.0 if group["weight_decay"] else 0.5


def on_both(change):
    """For a change of the weights' names, in which a target network must follow."""

    def changed(world):
        if "weight" in world.network[0]._parameters:
            change(world.network[0]), change(world.target[0])

    return changed


def halve_weights(world):
    with torch.no_grad():
        world.network[0].bias.mul_(0.5)


CHANGES = {
    "forward hook": hook(lambda w: w.network[0].register_forward_hook(lambda _, given, out: 0.8 * out)),
    "pre-hook": hook(lambda w: w.network[-1].register_forward_pre_hook(lambda _, given: given[0] + 0.1)),
    "backward hook": hook(
        lambda w: w.network[-1].register_full_backward_hook(
            lambda _, g, __: None if g[0] is None else (g[0] / 2,)
        )
    ),
    "gradient hook": hook(lambda w: w.network[-1].weight.register_hook(lambda gradient: -gradient)),
    "hook on all layers": hook(
        lambda w: nn.modules.module.register_module_forward_hook(
            lambda layer, _, out: out * 0.9 if type(layer) is nn.Linear else None
        )
    ),
    "optimiser's hook": hook(lambda w: w.optimizer.register_step_post_hook(lambda *_: halve_weights(w))),
    "hooks removed": remove_hooks,
    "layer replaced": replace_layer,
    "activation replaced": lambda w: w.network.__setitem__(1, nn.Softsign()),
    "layer inserted": lambda w: [each.insert(2, nn.Tanh()) for each in (w.network, w.target)],
    "forward replaced": lambda w: setattr(w.network[1], "forward", torch.sin),
    "pruned": on_both(lambda layer: prune.custom_from_mask(layer, "weight", torch.eye(4, 3))),
    "parametrised": on_both(lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh())),
    "data replaced": replace_data,
    "weights reloaded": lambda w: w.network.load_state_dict(w.target.state_dict()),
    "frozen or thawed": toggle_freezing,
    "mode switched": lambda w: w.network.train(not w.network.training),
    "optimiser reloaded": lambda w: w.optimizer.load_state_dict(copy.deepcopy(w.optimizer.state_dict())),
    "optimiser cleared": lambda w: w.optimizer.state.clear(),
    "optimiser replaced": replace_optimizer,
    "one weight restarted": restart_one_weight,
    "moment replaced": replace_moment,
    "rate": lambda w: w.optimizer.param_groups[0].update(lr=0.02),
    "decay": toggle_decay,
    "maximising": lambda w: w.optimizer.param_groups[0].update(maximize=True),
    "clipping": lambda w: setattr(w.update, "max_grad_norm", 0.05),
    "tau": lambda w: setattr(w.targets, "tau", 1 if w.targets.tau < 1 else 0.3),
    "field of the batch replaced": lambda w: w.batch.set("x", w.batch["x"].flip(-1)),
    "field of the batch changed": lambda w: w.batch["x"].mul_(0.7),
}
