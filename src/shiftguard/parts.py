"""Modules that declare their options and state as typed fields, and so can be saved as data."""

import copy
import dataclasses
import difflib
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar, dataclass_transform

import pydantic
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shiftguard.errors import ShiftguardError

Share = Annotated[float, pydantic.Field(gt=0, le=1)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Percentile = Annotated[float, pydantic.Field(ge=0, lt=100)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Count = Annotated[int, pydantic.Field(ge=1)]


def fitted(initial: Any = None, *, init: Literal[False] = False) -> Any:
    """A field that `fit` sets."""
    return dataclasses.field(init=init, repr=False, default_factory=lambda: copy.copy(initial))


def streaming(initial: Any = None, *, init: Literal[False] = False) -> Any:
    """A field that changes along a stream, and that `reset` restores."""
    declared = fitted(initial, init=init)
    declared.metadata = {"initial": initial}
    return declared


@dataclass_transform(eq_default=False, field_specifiers=(fitted, streaming))
class Part(nn.Module):
    """Subclasses are dataclasses. Tensor fields become buffers, which keep their precision.

    A field holds a tensor, bytes, a part, a JSON value, or a list, tuple or dict of these.
    """

    saved_as: ClassVar[str]
    kinds: ClassVar[dict[str, type["Part"]]] = {}

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, eq=False)
        for name in cls.fields():
            # A default left on the class would hide the buffer or submodule of that name.
            if name in vars(cls):
                delattr(cls, name)
        ours = cls.__module__.startswith("shiftguard.")
        cls.saved_as = cls.__name__ if ours else f"{cls.__module__}.{cls.__qualname__}"
        Part.kinds[cls.saved_as] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        part = super().__new__(cls)
        nn.Module.__init__(part)
        part.training = False
        return part

    @classmethod
    def fields(cls) -> dict[str, dataclasses.Field[Any]]:
        return {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self.__dict__.pop(name, None)
            self._buffers[name] = value
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(value: Any) -> Any:
            if isinstance(value, Part):
                return value._apply(fn)
            return value.to(fn(value.new_empty(0)).device)

        for name in self.fields():
            setattr(self, name, tree_map_only((Tensor, Part), move, getattr(self, name)))
        return self

    def reset(self) -> None:
        """Forgets the stream, and keeps what was fitted."""
        for name, field in self.fields().items():
            if "initial" in field.metadata:
                setattr(self, name, copy.copy(field.metadata["initial"]))


class Method(Part):
    """A detector or an adapter. Its options are checked against their annotations."""

    name: ClassVar[str]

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
        return {name: getattr(self, name) for name, field in self.fields().items() if field.init}

    def fresh(self) -> Self:
        """An unfitted copy with the same options."""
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
    """The subclasses of `base` that have a `name` of their own."""

    def __init__(self, base: type[M]) -> None:
        self.base = base

    def classes(self) -> dict[str, type[M]]:
        return {
            kind.name: kind
            for kind in Part.kinds.values()
            if issubclass(kind, self.base) and "name" in vars(kind)
        }

    def names(self) -> list[str]:
        return sorted(self.classes())

    def create(self, method: str | M) -> M:
        """A new object from a name, or an unfitted copy of a configured one."""
        if isinstance(method, self.base):
            return method.fresh()
        name = str(method).strip().lower().replace("_", "-")
        if name in self.classes():
            return self.classes()[name]()
        close = difflib.get_close_matches(name, self.names(), n=1)
        raise ShiftguardError(
            f"There is no {self.base.__name__.lower()} named {method!r}. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"Choose from: {', '.join(self.names())}."
        )
