"""Constructor arguments that are assigned later: each takes effect, or is refused."""

import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.core import recipes
from rl_lightning.core.notices import logger
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.setting_history import Record, SettingHistory

Checked = TypeVar("Checked")


class Stage(enum.IntEnum):
    """How far an object has come. When a run ends it falls back, but what is built stays so."""

    NEW = 0
    BUILT = 1
    SET_UP = 2
    TRAINING = 3


BUILT, SET_UP, TRAINING = Stage.BUILT, Stage.SET_UP, Stage.TRAINING


class Setting(NamedTuple):
    check: Callable[..., Any]
    limits: tuple[Any, ...]
    until: Stage | None
    attribute: str


def _is_ours(owner: type) -> bool:
    return owner.__module__.startswith("rl_lightning.")


class HasSettings:
    """Refuses an assignment to an argument of the library's constructors, unless that is `changeable`.

    Values stay plain attributes, since the compiler guards those by name. The arguments and attributes that a
    user's subclass adds are left alone.
    """

    argument_mend = "Pass {name}=... to the constructor."
    _argument_names: frozenset[str] = frozenset()
    _settings: dict[str, Setting]
    _users_names: set[str]
    _writer: type | None = None
    """The class whose constructor, or whose building of networks, is under way."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        ours = [each for each in cls.__mro__ if _is_ours(each) and "__init__" in vars(each)]
        cls._argument_names = frozenset(name for each in ours for name in recipes.parameters_of(each))
        if "__init__" in vars(cls):
            cls.__init__ = _constructing(cls, cls.__init__)  # type: ignore[method-assign]

    @functools.cached_property
    def setting_history(self) -> SettingHistory:
        """Of the settings that may change in mid-run."""
        return SettingHistory()

    def changeable(
        self,
        name: str,
        value: Any,
        check: Callable[..., Checked],
        *limits: Any,
        until: Stage | None = None,
        attribute: str | None = None,
    ) -> Checked:
        """Declare that an argument may be assigned later, and return `check(name, value, *limits)`.

        Args:
            until: the stage from which it is refused.
            attribute: where it is kept, if not under its name.
        """
        self._settings[name] = Setting(check, limits, until, attribute or name)
        self._users_names.discard(name)
        if until is None:
            self.setting_history.start(name, _as_plain(value))
        return check(name, value, *limits)

    def make_readable(self, name: str, value: Any) -> None:
        """For a setting that the library keeps elsewhere, and whose name a subclass may have taken."""
        if name not in vars(self) and not hasattr(type(self), name):
            setattr(self, name, value)

    def restrict(self, name: str, until: Stage) -> None:
        """For a setting that a parent class can change for longer."""
        self._settings[name] = self._settings[name]._replace(until=until)
        self.setting_history.drop(name)

    # What a class with settings defines.

    def settings_stage(self) -> Stage:
        raise NotImplementedError

    def check_settings(self) -> None:
        """Refuse values that do not go together. It follows the constructor, and each assignment."""

    def apply_setting(self, name: str, value: Any) -> None:
        """Bring what was derived from a setting up to date. It may refuse, before it has changed anything."""

    def remember_setting(self, name: str, value: Any) -> None:
        """After an assignment that has taken effect."""

    # Assignment.

    @contextmanager
    def writing_attributes(self, writer: type) -> Iterator[None]:
        """What a class assigns while it makes itself happens again on loading, so it is not remembered."""
        before, vars(self)["_writer"] = self._writer, writer
        try:
            yield
        finally:
            vars(self)["_writer"] = before

    def assign_settings(self, values: Mapping[str, Any]) -> None:
        """They are checked together, so their order does not matter."""
        values = {name: _as_argument(value) for name, value in values.items()}
        checked = dict(self._checked(name, value) for name, value in values.items())
        before = {attribute: getattr(self, attribute) for attribute in checked}
        is_made = self._writer is None
        try:
            self._store(checked)
            if is_made:
                self.check_settings()
            for name, value in values.items():
                self.apply_setting(name, value)
        except Exception:
            self._store(before)
            raise
        if is_made:
            for name, value in values.items():
                self.setting_history.add(name, _as_plain(value))
                self.remember_setting(name, _as_plain(value))

    def resume_settings(self, record: Record) -> None:
        """Take up what an earlier run was assigned, except where this object has been given other values."""
        values = self.setting_history.missed(record)
        self.assign_settings(values)
        self.setting_history.take_over({name: record[name] for name in values})
        for name, value in values.items():
            logger.info(f"{type(self).__name__} goes on with {name}={value!r}, which the run was assigned.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._argument_names or (self._writer is not None and _is_ours(self._writer)):
            super().__setattr__(name, value)
        elif self._writer is not None and name not in self._settings:
            self._users_names.add(name)
            super().__setattr__(name, value)
        elif name in self._users_names or self._is_a_part(name, value):
            super().__setattr__(name, value)
        else:
            self.assign_settings({name: value})

    def _is_a_part(self, name: str, value: Any) -> bool:
        """Whether it is a network, an optimiser or a learned number that only shares an argument's name."""
        if isinstance(value, Tensor):
            return value.requires_grad
        is_held = name in vars(self).get("_modules", ())
        return isinstance(value, nn.Module | Optimizer) and (is_held or not _is_ours(type(self)))

    def _checked(self, name: str, value: Any) -> tuple[str, Any]:
        """The attribute that keeps a setting, and what it is to hold."""
        subject, mend = f"{type(self).__name__}.{name}", self.argument_mend.format(name=name)
        if (setting := self._settings.get(name)) is None:
            raise AttributeError(f"{subject} cannot be assigned. {mend}")
        checked = setting.check(name, value, *setting.limits)
        is_fixed = setting.until is not None and self.settings_stage() >= setting.until
        if is_fixed and self._writer is None and checked != getattr(self, setting.attribute):
            if setting.until is BUILT:
                raise AttributeError(f"{subject} cannot change once the networks are built. {mend}")
            raise AttributeError(f"{subject} cannot change during a run. Assign it before or after `fit`.")
        # Its owner may go on to change a tensor in place.
        return setting.attribute, value if isinstance(value, Tensor) and type(checked) is float else checked

    def _store(self, attributes: Mapping[str, Any]) -> None:
        for attribute, value in attributes.items():
            super().__setattr__(attribute, value)


class RemembersSettings(HasSettings, recipes.RemembersArguments):
    """A checkpoint makes it again with the values that have been assigned."""

    argument_mend = "Pass {name}=... to the constructor, or use load(path, {name}=...) if the weights fit it."

    def remember_setting(self, name: str, value: Any) -> None:
        # A user's constructor may do anything with an argument, so there the assignment is repeated.
        if name in self.init_arguments and _is_ours(type(self)):
            self.init_arguments[name] = value
        else:
            self.assigned_settings = {**self.assigned_settings, name: value}


def _constructing(owner: type, init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def construct(self: HasSettings, *args: Any, **kwargs: Any) -> None:
        recipes.refuse_unknown(owner, args, kwargs)
        vars(self).setdefault("_settings", {})
        vars(self).setdefault("_users_names", set())
        with self.writing_attributes(owner):
            init(self, *args, **kwargs)
        if self._writer is None:
            self.check_settings()

    return construct


def _as_plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value


def _as_argument(value: Any) -> Any:
    """A schedule that was read from a module may be assigned back."""
    return value.setting if isinstance(value, Schedule) else value
