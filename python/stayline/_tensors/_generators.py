"""Saves, seeds and restores the global random generators of PyTorch, NumPy and `random`.

The loaders do this for every batch, so it has to be cheap. The libraries' own get_state and
set_state convert 624 words one by one, which takes up to 90 microseconds; here they are copied as
bytes. _randomness.py decides on the seeds.
"""

import ctypes
import random
from typing import Any, Protocol

import numpy as np
import torch

_WORDS = 624
# NumPy's type stubs lack them. Setting one drops the spare normal deviate.
_get_bit_generator = vars(np.random)["get_bit_generator"]
_set_bit_generator = vars(np.random)["set_bit_generator"]


class GlobalGenerator(Protocol):
    def save(self) -> Any:
        """What `restore` takes. It may advance the generator."""

    def restore(self, saved: Any) -> None: ...

    def seed(self, number: int) -> None:
        """Numbers that differ in their low 32 bits give different streams."""

    def fingerprint(self) -> object:
        """After `save` or `seed`, any draw changes this."""


def _scramble(number: int, salt: int) -> int:
    """One to one on 32 bits, which is all that a Mersenne twister's seed has. NumPy and PyTorch
    expand a seed alike, so each needs a salt of its own."""
    number = (number + salt) * 0x9E3779B1 & 0xFFFFFFFF
    return number ^ number >> 15


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class _Torch:
    """The CPU's generator, and those of the GPUs once the program has initialised CUDA."""

    def save(self) -> list[tuple[torch.Generator, torch.Tensor]]:
        return [(generator, generator.get_state()) for generator in self._generators()]

    def restore(self, saved: list[tuple[torch.Generator, torch.Tensor]]) -> None:
        for generator, state in saved:
            generator.set_state(state)

    def seed(self, number: int) -> None:
        # All devices get one seed, as a batch may be on another when another replica has it.
        seed = _scramble(number, 0)
        for generator in self._generators():
            generator.manual_seed(seed)

    def fingerprint(self) -> object:
        return [ctypes.string_at(state.data_ptr(), state.nbytes) for _, state in self.save()]

    def _generators(self) -> tuple[torch.Generator, ...]:
        if torch.cuda.is_initialized():
            return (torch.default_generator, *torch.cuda.default_generators)
        return (torch.default_generator,)


class _NumPy:
    """Its state is that of a bit generator, and the spare one of a pair of normal deviates."""

    def __init__(self) -> None:
        self._bits: Any = None
        # The words and the position, unless the program has installed another algorithm.
        self._state: memoryview | None = None

    def save(self) -> tuple[Any, Any, float | None]:
        bits, state = self._current()
        saved: Any
        if state is None:
            saved, spare = np.random.get_state(legacy=False), None
        else:
            saved = bytes(state)
            # A deviate that leaves the words alone was the spare one.
            deviate = np.random.standard_normal()
            spare = deviate if bytes(state) == saved else None
        _set_bit_generator(bits)
        return bits, saved, spare

    def restore(self, saved: tuple[Any, Any, float | None]) -> None:
        bits, before, spare = saved
        _set_bit_generator(bits)
        if (state := self._current()[1]) is None:
            np.random.set_state(before)
        elif spare is None:
            state[:] = before
        else:
            words: Any = memoryview(before).cast("I").tolist()
            np.random.set_state(("MT19937", words[:_WORDS], words[_WORDS], 1, spare))

    def seed(self, number: int) -> None:
        np.random.seed(_scramble(number, 0x55555555))
        _set_bit_generator(_get_bit_generator())

    def fingerprint(self) -> object:
        bits, state = self._current()
        return repr(bits.state) if state is None else bytes(state)

    def _current(self) -> tuple[Any, memoryview | None]:
        if (bits := _get_bit_generator()) is not self._bits:
            twister = type(bits) is np.random.MT19937
            self._state = _memory(bits.ctypes.state_address, 4 * _WORDS + 4) if twister else None
            self._bits = bits
        return bits, self._state


class _Python:
    """The functions of `random` are methods of one object, whose base class is a C struct that has
    the words and the position behind the object's header, and no pointers."""

    def __init__(self) -> None:
        self._generator = vars(random)["_inst"]
        header, whole = object.__basicsize__, random.Random.__mro__[1].__basicsize__
        self._state = _memory(id(self._generator) + header, whole - header)

    def save(self) -> tuple[bytes, float | None]:
        return bytes(self._state), self._generator.gauss_next

    def restore(self, saved: tuple[bytes, float | None]) -> None:
        self._state[:], self._generator.gauss_next = saved

    def seed(self, number: int) -> None:
        self._generator.seed(_scramble(number, 0xAAAAAAAA))

    fingerprint = save


GENERATORS: tuple[GlobalGenerator, ...] = (_Torch(), _NumPy(), _Python())
