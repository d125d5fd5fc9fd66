"""The search of the garbage collector's objects for modules and optimizers."""

import gc

import torch

from stayline._tensors._heap import Heap


def test_a_search_during_a_collections_finalizers_finds_what_that_has_promoted():
    heap, found = Heap(), []

    class Garbage:
        def __del__(self):
            found.extend(heap.objects())

    heap.search_ahead()
    module = torch.nn.Identity()
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    gc.collect(1)
    assert any(thing is module for thing in found)
