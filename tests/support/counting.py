"""Counts what code asks of its device, on any device."""

from collections import Counter

from torch.overrides import TorchFunctionMode

# Their results, or the sizes of those, must reach the host.
WAITING = {"tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}


class Calls(TorchFunctionMode):
    """Of torch's functions and methods, by name. Reading an attribute is none."""

    def __init__(self):
        super().__init__()
        self.by_name = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ not in ("__get__", "__len__"):
            self.by_name[function.__name__] += 1
        return function(*arguments, **(options or {}))

    @property
    def num_waits(self):
        return sum(self.by_name[name] for name in WAITING)
