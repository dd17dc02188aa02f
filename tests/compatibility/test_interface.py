"""`interface.txt` lists every public name and argument. Lines may be added, and none removed.

`python -m tests.compatibility.test_interface` prints the list as it is now.
"""

import importlib
import inspect
import pathlib

import jaxfeed as jf

MODULES = [
    "jaxfeed",
    "jaxfeed.audio",
    "jaxfeed.image",
    "jaxfeed.orbax",
    "jaxfeed.testing",
    "jaxfeed.text",
    "jaxfeed.video",
]


def arguments(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else place
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({where}: {parameter.name}{default})"


def lines_of(name, value):
    yield name
    if inspect.isfunction(value):
        yield from arguments(name, value)
    elif name.endswith("Handler"):  # its members are Orbax's, and vary with Orbax's release
        return
    elif inspect.isclass(value) and not issubclass(value, Exception):
        if value not in (jf.Dataset, jf.Stream, jf.Batches, jf.Iterator):  # not built directly
            yield from arguments(name, value)
        for member in dir(value):
            if not member.startswith("_") and value is not jf.Spec:  # it has shape and dtype
                yield from lines_of(f"{name}.{member}", inspect.getattr_static(value, member))


def interface():
    modules = map(importlib.import_module, MODULES)
    named = ((f"{m.__name__}.{name}", getattr(m, name)) for m in modules for name in m.__all__)
    return [line.removeprefix("jaxfeed.") for pair in named for line in lines_of(*pair)]


def test_the_interface_is_the_one_that_is_listed():
    listed = pathlib.Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert sorted(interface()) == sorted(listed)


if __name__ == "__main__":
    print("\n".join(interface()))
