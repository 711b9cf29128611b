"""NumPy's operators and usual methods, for any class that can apply a JAX function to itself."""

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

_ARITHMETIC = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
_OTHERS = "eq ne lt le gt ge neg pos abs invert"
_METHODS = """
    all any argmax argmin argsort astype clip conj conjugate copy cumprod cumsum diagonal dot flatten max mean min prod
    ravel repeat reshape round sort squeeze std sum swapaxes take trace transpose var view
"""
_PROPERTIES = "T mT real imag"


class Operators:
    __slots__ = ()
    __array_priority__ = 1000
    __hash__ = None  # type: ignore[assignment]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _apply(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`fn(self, *args, **kwargs)`. `fn` is one of this module's, so it can be cached for good."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def at(self) -> "_Updater":
        """As for a JAX array: `x.at[index].set(value)`."""
        return _Updater(self, None)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no len().")
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return self._apply(operator.getitem, index)


class _Updater:
    def __init__(self, array: Operators, index: Any) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> "_Updater":
        return _Updater(self._array, index)

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._array._apply, _update, name, self._index)


def _update(x: Any, name: str, index: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(x.at[index], name)(*args, **kwargs)


class Number:
    """An int that is an operand, and so must not be compiled into the program."""

    def __init__(self, value: int) -> None:
        self.value = value


def _method(fn: Callable[..., Any], numbers: bool = False) -> Callable[..., Any]:
    def method(self: Operators, *args: Any, **kwargs: Any) -> Any:
        if numbers and args:
            (other,) = args
            if other is None or isinstance(other, str):
                return NotImplemented
            args = (Number(other) if type(other) is int else jnp.asarray(other) if type(other) is list else other,)
        return self._apply(fn, *args, **kwargs)

    return method


def _reflected(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: fn(b, a)


def _calling(name: str) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


for _name in (_ARITHMETIC + " " + _OTHERS).split():
    _fn = divmod if _name == "divmod" else getattr(operator, f"__{_name}__")
    # A fixed integer power is exact, and defined for a negative base.
    setattr(Operators, f"__{_name}__", _method(_fn, numbers=_name != "pow"))
    if _name in _ARITHMETIC.split():
        setattr(Operators, f"__r{_name}__", _method(_reflected(_fn), numbers=True))
for _name in _METHODS.split():
    setattr(Operators, _name, _method(_calling(_name)))
for _name in _PROPERTIES.split():
    setattr(Operators, _name, property(_method(operator.attrgetter(_name))))
