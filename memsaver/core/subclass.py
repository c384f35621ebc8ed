"""Changes an object's behaviour in place, by switching it to a subclass of its own class.

The subclass has its base's name and adds no attribute. So code that finds variables, or names them
in a file, by class name and attribute path sees no difference. A wrapper would change both.
"""

from collections.abc import Callable
from typing import Any

Derive = Callable[[Any], type]  # returns the subclass for a base class, the same one each time


class _Derived:
    """Marks the classes made here."""

    __slots__ = ()


def is_derived(instance: Any) -> bool:
    return isinstance(instance, _Derived)


def set_class(instance: Any, cls: Any) -> None:
    object.__setattr__(instance, "__class__", cls)


def derive_in_place(instance: Any, derive: Derive) -> None:
    set_class(instance, derive(instance.__class__))


def inherited(base: type, derive: Derive, name: str) -> Callable[..., Any]:
    """Return a plain function that calls the base's method `name`, whatever descriptor that is."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(derive(base), self), name)(*args, **kwargs)  # type: ignore[arg-type]

    return method


def subclass(base: Any, derive: Derive, namespace: dict[str, Any], **keywords: Any) -> type:
    """Create a subclass of `base` with the same name, and with the members in `namespace`.

    `derive` is the caller's function that maps `base` to this subclass. Unpickling an instance
    calls `derive` to get the class back.
    """

    def reduce(self: Any, protocol: int) -> Any:
        # Pickle can find only the base class by its name.
        rebuild, args, *rest = base.__reduce_ex__(self, protocol)
        if getattr(rebuild, "__self__", None) is cls:  # a class method, as in Keras 3
            rebuild = getattr(base, rebuild.__name__)
        elif args and args[0] is cls:
            rebuild, args = _rebuild, (rebuild, derive, base, *args[1:])
        return (rebuild, args, *rest)

    own = {"__module__": base.__module__, "__doc__": base.__doc__, "__reduce_ex__": reduce}
    namespace = {"__slots__": (), **own, **namespace}
    cls = type(base)(base.__name__, (base, _Derived), namespace, **keywords)
    return cls


def _rebuild(rebuild: Callable[..., Any], derive: Derive, base: type, *args: Any) -> Any:
    return rebuild(derive(base), *args)
