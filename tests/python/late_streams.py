"""CUDA's streams for CPU tensors. A side stream makes its writes only once somebody waits for it,
so code that does not wait gets a wrong result each time."""

import contextlib
import threading

from torch.utils._python_dispatch import TorchDispatchMode

from stayline._tensors import _cuda

_current = threading.local()


class Stream(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.pending = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function._schema.is_mutable:
            return function(*args, **kwargs or {})
        self.pending.append(lambda: function(*args, **kwargs or {}))
        return (kwargs or {}).get("out", args[0])

    def synchronize(self):
        while self.pending:
            self.pending.pop(0)()

    def wait_stream(self, other):
        other.synchronize()


def current():
    return vars(_current).setdefault("stream", Stream())


def install(set_attribute=setattr):
    set_attribute(_cuda, "current_stream", lambda _: current())


@contextlib.contextmanager
def on_a_side_stream():
    main, _current.stream = current(), Stream()
    with _current.stream:
        yield
    _current.stream = main


def run_hooks_on_a_side_stream(parameter):
    """As autograd does if the forward pass has used the parameter on one. It takes in the hooks
    that are there now."""
    for key, hook in parameter._post_accumulate_grad_hooks.items():

        def on_the_side(parameter, hook=hook):
            with on_a_side_stream():
                hook(parameter)

        parameter._post_accumulate_grad_hooks[key] = on_the_side
