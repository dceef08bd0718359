"""Modules that declare their options and state as typed fields, and so can be saved as data."""

import copy
import dataclasses
import difflib
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from importlib.metadata import entry_points
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar, dataclass_transform

import numpy as np
import pydantic
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shiftguard.calls import parse_call
from shiftguard.errors import ShiftguardError, first_line, require

Share = Annotated[float, pydantic.Field(gt=0, le=1)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Percentile = Annotated[float, pydantic.Field(ge=0, lt=100)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Count = Annotated[int, pydantic.Field(ge=1)]
_MODULE_ATTRIBUTES = (*vars(nn.Module()), "_rebuilt")


def fitted(initial: Any = None, *, init: Literal[False] = False) -> Any:
    """Declares a field that `fit` sets. It is saved, and is no option of the constructor.

    Args:
        initial: Its value before `fit`. Each object gets a copy.
        init: Always false. It tells type checkers that the constructor does not take the field.

    Returns:
        The field's declaration, as in `mean: Tensor = fitted()`.
    """
    return dataclasses.field(init=init, repr=False, default_factory=lambda: copy.copy(initial))


def streaming(initial: Any = None, *, init: Literal[False] = False) -> Any:
    """Declares a field that changes along a stream, and that `reset` restores.

    Args:
        initial: Its value at the start of a stream. Each object gets a copy.
        init: Always false. It tells type checkers that the constructor does not take the field.

    Returns:
        The field's declaration, as in `rows: int = streaming(0)`.
    """
    declared = fitted(initial, init=init)
    declared.metadata = {"initial": initial}
    return declared


@dataclass_transform(eq_default=False, field_specifiers=(fitted, streaming))
class Part(nn.Module):
    """A module whose typed fields are all of its state, so that it can be saved as data.

    Subclasses are dataclasses. A field holds a tensor, bytes, a part, a JSON value, or a list,
    tuple or dict of these. Tensor fields become buffers, which change device but keep their
    precision.

    `class Mine(Part, tag="mine")` names it in saved guards, so that it can be renamed or moved.
    Without a tag, its module and class name serve.

    Raises:
        ShiftguardError: A subclass takes a tag that a class of another module has.
    """

    tag: ClassVar[str]
    wide_on_cpu: ClassVar[tuple[str, ...]] = ()  # fields in float64 there, and float32 elsewhere
    kinds: ClassVar[dict[str, type["Part"]]] = {}

    def __init_subclass__(cls, tag: str | None = None) -> None:
        if cls.__module__.startswith("torch."):  # the exporter's proxies, where layers are shared
            return
        dataclasses.dataclass(cls, eq=False)
        for name in cls.fields():
            # A default left on the class would hide the buffer or submodule of that name.
            if name in vars(cls):
                delattr(cls, name)
        cls.tag = tag or f"{cls.__module__}.{cls.__qualname__}"
        other = Part.kinds.get(cls.tag, cls)
        require(
            other.__module__ == cls.__module__,  # a notebook defines its classes again and again
            f"{cls.__name__} cannot be {cls.tag!r}: that is {other.__module__}.{other.__name__}. "
            "Give it a name of its own.",
        )
        Part.kinds[cls.tag] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        part = super().__new__(cls)
        nn.Module.__init__(part)
        part.training = False
        return part

    @classmethod
    def fields(cls) -> dict[str, dataclasses.Field[Any]]:
        """Returns the declared fields by name, the inherited ones first."""
        return {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self.__dict__.pop(name, None)
            self._buffers[name] = value
        elif type(value) in (int, float, bool, str) and name in self.__dict__:
            self.__dict__[name] = value  # a counter, for which torch's checks cost more than a row
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(narrows: bool, value: Any) -> Any:
            if isinstance(value, Part):
                return value._apply(fn)
            device = fn(value.new_empty(0, dtype=torch.float32)).device
            return (value.float() if narrows and device.type != "cpu" else value).to(device)

        for name in self.fields():
            moved = partial(move, name in self.wide_on_cpu)
            setattr(self, name, tree_map_only((Tensor, Part), moved, getattr(self, name)))
        return self

    def reset(self) -> None:
        """Forgets the stream, and keeps what was fitted."""
        for name, field in self.fields().items():
            if "initial" in field.metadata:
                setattr(self, name, copy.copy(field.metadata["initial"]))

    def undeclared(self) -> dict[str, Any]:
        """Returns a summary of each attribute that is no field, by which a change to it shows."""
        if type(self).__module__.startswith("shiftguard."):
            return {}
        values = {**vars(self), **self._buffers, **self._parameters, **self._modules}
        return {
            name: _summary(value)
            for name, value in values.items()
            if name not in (*self.fields(), *_MODULE_ATTRIBUTES)
            and not isinstance(getattr(type(self), name, None), cached_property)
        }

    def restarted(self) -> Self:
        """Returns a copy that has seen no stream, and shares the fitted tensors."""
        other = copy.deepcopy(self, {id(tensor): tensor for tensor in self.buffers()})
        other.reset()
        return other


def _summary(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return _summary(value.state_dict())
    if isinstance(value, Tensor | np.ndarray):
        return tuple(value.shape), repr(value.flatten()[:4096].tolist())
    if isinstance(value, Mapping | list | tuple | set):
        return list(map(_summary, value.items() if isinstance(value, Mapping) else value))
    # Of any other object, its attributes: an estimator gains some when it is fitted.
    return sorted(vars(value)) if hasattr(value, "__dict__") else repr(value)


class HostPart(Part):
    """A part that works in NumPy, and so stays on the CPU."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self


class Method(Part):
    """A detector or an adapter.

    A subclass that sets `name` is registered under it, and saved with the tag `role:name`. Its
    plain fields are its options, which are checked against their annotations.

    Attributes:
        role: "detector" or "adapter".
        name: What `Guard` and the command line call it: lower case, with hyphens.

    Raises:
        ShiftguardError: An option has the wrong type or is out of range.
    """

    role: ClassVar[str]
    name: ClassVar[str]

    def __init_subclass__(cls, tag: str | None = None) -> None:
        super().__init_subclass__(f"{cls.role}:{cls.name}" if "name" in vars(cls) else tag)

    def __post_init__(self) -> None:
        for option, value in self.options().items():
            try:
                setattr(self, option, _validator(self.fields()[option]).validate_python(value))
            except pydantic.ValidationError as error:
                reason = error.errors()[0]["msg"].removeprefix("Input ")
                raise ShiftguardError(
                    f"{type(self).__name__}: {option}={value!r} is not valid: it {reason}."
                ) from None

    def options(self) -> dict[str, Any]:
        """Returns the constructor's arguments by name."""
        return {name: getattr(self, name) for name, field in self.fields().items() if field.init}

    def fresh(self) -> Self:
        """Returns an unfitted copy with the same options."""
        return type(self)(**tree_map_only(Method, Method.fresh, self.options()))

    def __str__(self) -> str:
        """The name, with the options that differ from their defaults."""
        changed = [
            f"{option}={value}"
            for option, value in self.options().items()
            if value != self.fields()[option].default
        ]
        return f"{self.name}({', '.join(changed)})" if changed else self.name


@cache
def _validator(option: dataclasses.Field[Any]) -> pydantic.TypeAdapter[Any]:
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    annotation: Any = option.type
    return pydantic.TypeAdapter(annotation, config=config)


M = TypeVar("M", bound=Method)


class Registry(Generic[M]):
    """The subclasses of `base` that have a `name` of their own, installed plug-ins included.

    Args:
        base: `Detector` or `Adapter`.
    """

    def __init__(self, base: type[M]) -> None:
        self.base = base

    def names(self) -> list[str]:
        """Returns every name that can be asked for, in alphabetical order.

        Raises:
            ShiftguardError: An installed plug-in fails to load.
        """
        load_plugins(self.base.role)
        kinds = (kind for kind in Part.kinds.values() if issubclass(kind, self.base))
        return sorted(kind.name for kind in kinds if "name" in vars(kind))

    def create(self, method: str | M) -> M:
        """Makes a method.

        Args:
            method: A registered name, a name with options such as "knn(k=5)", or a configured
                object. The `str` and the `repr` of a method both serve.

        Returns:
            A new object, or an unfitted copy of the configured one.

        Raises:
            ShiftguardError: No method has that name or option, or a plug-in fails to load.
        """
        if isinstance(method, self.base):
            return method.fresh()
        name, options = parse_call(str(method), self.create)
        kind = self._kind(name)
        known = [option for option, field in kind.fields().items() if field.init]
        for option in options:
            require(
                option in known,
                f"{name} has no option {option!r}. Its options are: {', '.join(known) or 'none'}.",
            )
        return kind(**options)

    def _kind(self, given: str) -> type[M]:
        name = given.lower().replace("_", "-")
        kind = find_kind(f"{self.base.role}:{name}")
        for other in (kind, *(x for x in Part.kinds.values() if x.__name__ == given)):
            if other and issubclass(other, self.base) and other.tag.startswith(self.base.role):
                return other
        close = difflib.get_close_matches(name, self.names(), n=1)
        raise ShiftguardError(
            f"There is no {self.base.role} named {given!r}. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"Choose from: {', '.join(self.names())}."
        )


def find_kind(tag: str) -> type[Part] | None:
    """Plug-ins are imported only for a tag that is not known without them."""
    for role in ("detector", "adapter"):
        if tag not in Part.kinds:
            load_plugins(role)
    return Part.kinds.get(tag)


def load_plugins(role: str) -> None:
    """Imports the entry points of the group `shiftguard.detectors` or `shiftguard.adapters`."""
    for plugin in entry_points(group=f"shiftguard.{role}s"):
        try:
            plugin.load()
        except Exception as error:
            raise ShiftguardError(
                f"The plug-in {plugin.name} ({plugin.value}) fails to load: {first_line(error)}. "
                "Repair or uninstall its package."
            ) from error
