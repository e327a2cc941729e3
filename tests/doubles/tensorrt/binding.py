"""Make plain classes as unforgiving as TensorRT's bindings, for one version at a time."""

from dataclasses import dataclass


@dataclass
class Field:
    """A property, kept in the attribute of its name with an underscore before it."""

    default: object = None
    writable: bool = True
    since: tuple = (0,)
    until: tuple = (99,)
    writable_until: tuple = (99,)


def only(since=(0,), until=(99,), name=None):
    """With `name`, the member takes the place of an earlier one."""

    def mark(member):
        member.since, member.until, member.__name__ = since, until, name or member.__name__
        return member

    return mark


def offered(member, version):
    return getattr(member, "since", (0,)) <= version < getattr(member, "until", (99,))


def start_cuda(trt):
    """Without a driver, 8.5.2 gives its reason as a warning, and logs no error."""
    if not trt._controls.has_driver:
        trt._log("WARNING", "Unable to determine GPU memory usage")
        trt._log("WARNING", "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")


def specialise(cls, trt, version):
    """Return the class with only the members of this version. It refuses any other attribute."""
    members = {"_trt": trt}
    for name, member in vars(cls).items():
        if name in ("__dict__", "__weakref__", "since", "until") or not offered(member, version):
            continue
        if isinstance(member, Field):
            members[f"_{name}"] = member.default
            member = _property(f"_{name}", member.writable and version < member.writable_until)
        members[member.__name__ if hasattr(member, "since") else name] = member
    if not getattr(cls, "_for_subclassing", False):
        members["__setattr__"] = _set_known
    return type(cls.__name__, (), members)


def _property(attribute, writable):
    def write(self, value):
        setattr(self, attribute, value)

    return property(lambda self: getattr(self, attribute), write if writable else None)


def _set_known(self, name, value):
    if not name.startswith("_") and not hasattr(type(self), name):
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
    object.__setattr__(self, name, value)
