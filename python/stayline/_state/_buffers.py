"""Keeps what a step changes in modules the same on all replicas: their buffers, such as BatchNorm's
statistics, and any other attribute that holds data.

A step that commits leaves everybody with the changes of its first contributor that had samples. One
that fails, or is read-only, leaves the modules as they were. Those that are each replica's own, as
metrics are, keep what any step that commits does to them.

Before the vote the members tell each other whether they had samples, whether they changed anything,
and how their persistent buffers are laid out. If the layouts agree, those buffers are broadcast as
they lie. All else travels with its description, and only if it has changed.

This exchange stops if the first step changes nothing but the values in persistent buffers. Those
are then broadcast without it, for the gradients' round has told who had samples. A member that
changes something else later cannot begin the exchange alone, for the others are at the vote. So it
vetoes the step, and the retry of a vetoed step has the exchange on all.
"""

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Container
from functools import partial

import torch
from torch import Tensor, nn

from stayline import _core
from stayline._state._attributes import Changes, Keys, Scope, Snapshot, is_output
from stayline._state._registry import Registry
from stayline._state._scopes import is_metric
from stayline._step._loop import Loop, Participant
from stayline._tensors import _copies, _tree
from stayline._tensors._operands import buffer_of
from stayline.errors import BadArgumentError, UnsupportedError

# A longer container, such as a vocabulary, would take too long to compare at each step.
_MOST_ITEMS = 4096
# So would a history of tensors, each of which is copied and sent. This allows for 64.
_ARRAY_COST = 63
_THOROUGH_AT_FIRST = 3
_THOROUGH_EVERY = 64
_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked", "_extra_state"})


class Buffers(Participant):
    def __init__(
        self,
        loop: Loop,
        registry: Registry,
        has_samples: Callable[[], bool],
        first_with_samples: Callable[[], str | None],
    ) -> None:
        self._loop = loop
        self._registry = registry
        self._has_samples = has_samples
        self._first_with_samples = first_with_samples
        self._added: list[nn.Module] = []
        # Whether the next step has the exchange, and whether any has needed it. Both heal.
        self.exchanging = True
        self.needed = False
        # The members of the last step, if it was vetoed.
        self._saw_veto: list[str] = []
        self._watch = _copies.Watch()
        self._steps_with_samples = 0
        self._warned = False
        # Of the open step: the persistent buffers as they were and as they are to be, what has
        # changed here, what of that the others could take, and what the root has changed.
        self._before: _copies.Packed | None = None
        self._after: _copies.Packed | None = None
        self._changed: Keys = {}
        self._own: Changes = {}
        self._theirs: Changes = {}
        self._needed_now = False
        # Of the persistent buffers, at the last exchange or else at the first step.
        self._layout: list[object] | None = None
        self.follow([])

    def add(self, root: nn.Module) -> None:
        """Its persistent buffers are broadcast at every step."""
        self._added.append(root)

    def follow(self, scopes: list[Scope]) -> None:
        """For before the first step, with the scopes of all known modules."""
        self._snapshot = Snapshot(scopes, _MOST_ITEMS, _ARRAY_COST)
        added = {id(module) for root in self._added for module in root.modules()}
        local = [part for part in self._registry.local_parts if isinstance(part, nn.Module)]
        wrapped = Counter(self._registry.modules) - Counter(
            part for part in self._registry.parts if isinstance(part, nn.Module)
        )
        apart = {id(module) for root in wrapped for module in root.modules()} - added
        local += [m for scope in scopes if (m := scope.module) is not None and is_metric(m)]
        own = {id(module) for root in local for module in root.modules()}
        apart |= own
        self._local = {i for i, scope in enumerate(scopes) if id(scope.module) in own}
        self._shared = {i for i, scope in enumerate(scopes) if id(scope.module) not in apart}
        self._broadcast = {
            i for i in self._shared if scopes[i].is_buffers and id(scopes[i].module) in added
        }
        modules = {id(scope.module): scope.module for scope in scopes}.values()
        names = {key for m in modules if m is not None for key, _ in m._parameters.items()}
        buffers = {key for scope in scopes if scope.is_buffers for key in scope.read()}
        counts = {key for i, key, _ in self._snapshot.arrays() if i in self._local}
        self._names = _STATISTICS | ((buffers | counts) - names)
        self._sort_tensors()

    def changes_in_a_step(self) -> Callable[[int, str], bool]:
        """Tells that of a tensor in a state_dict, which may be a copy and then goes by its name."""
        arrays = (_copies.memory_of(array) for array in self._snapshot.present_arrays())
        addresses = {0, *(tensor.data_ptr() for tensor in arrays if tensor is not None)}

        def changes(address: int, name: str) -> bool:
            last = name[:-2].rpartition("'")[2].rpartition(".")[2]
            return address in addresses or last in self._names or "_extra_state'" in name

        return changes

    def begin(self) -> None:
        if self._loop.local:
            return
        if changed := self._note_changes():
            self._snapshot.retake(changed)
            self._sort_tensors()
        self._before = _copies.Packed(self._persistent) if self._persistent else None
        early = self._steps_with_samples < _THOROUGH_AT_FIRST
        self._watch.begin(thorough=early or self._loop.number % _THOROUGH_EVERY == 0)

    def before_vote(self) -> None:
        if self._loop.local:
            return
        self._changed = self._changes()
        self._steps_with_samples += self._has_samples()
        keys = self._shared_among(self._changed)
        own = self._snapshot.describe(keys) if keys else {}
        rebound = any(i in self._broadcast for i in self._changed)
        places = self._present_persistent() if rebound else self._persistent_places
        layout: list[object] = [(i, key, t.dtype, t.is_cuda, *t.shape) for i, key, t in places]
        if self._layout is None:
            self._layout = layout
        rebound |= layout != self._layout
        info = self._loop.info
        if len(info.members) == 1:
            self._layout, self._needed_now = layout, bool(own) or rebound
        elif self.exchanging or self._all_saw_veto():
            self._layout = layout
            self._exchange(own, [tensor for _, _, tensor in places], rebound)
        elif own or rebound:
            self._loop.veto("a module has begun to change in the steps; the retry shares that")
        elif places:
            first = self._first_with_samples()
            root = info.contributors[0] if first is None else info.members.index(first)
            self._broadcast_as_they_lie(self._persistent, root)

    def has_changed_state(self) -> bool:
        return bool(self._changes() or (self._before is not None and self._before.altered()))

    def end(self, committed: bool) -> None:
        if self._loop.local:
            return
        if committed:
            self._adopt()
            self.exchanging = self.needed = self.needed or self._needed_now
        else:
            # A step that is dropped unused may have been open while the program did anything.
            self._restore(
                all_attributes=self._loop.activity.touched or self._loop.reason is not None
            )
        if committed or self._loop.reason is not None:
            self._saw_veto = self._loop.info.members if self._loop.was_vetoed else []
        self._reset()

    def begin_read_only(self) -> None:
        self.begin()

    def end_read_only(self) -> None:
        if self._loop.local:
            return
        if not self._warned and self._before is not None and self._before.altered():
            self._warned = True
            logging.getLogger("stayline").warning(
                "a read-only step changed a model's buffers, as observers do; they are put back"
            )
        self._restore(all_attributes=True, spared=() if self._loop.reason else self._local)
        self._reset()

    def _reset(self) -> None:
        self._before = self._after = None
        self._changed, self._own, self._theirs = {}, {}, {}
        self._needed_now = False

    def _sort_tensors(self) -> None:
        self._persistent_places: list[tuple[int, str, Tensor]] = []
        self._watched: list[tuple[int, str, Tensor]] = []
        for i, key, array in self._snapshot.arrays():
            if (tensor := _copies.memory_of(array)) is not None:
                places = self._persistent_places if self._is_broadcast(i, key) else self._watched
                places.append((i, key, tensor))
        self._persistent = [tensor for _, _, tensor in self._persistent_places]
        self._watch.follow(tensor for _, _, tensor in self._watched)

    def _is_broadcast(self, i: int, key: str) -> bool:
        return i in self._broadcast and self._snapshot.scopes[i].persists(key)

    def _present_persistent(self) -> list[tuple[int, str, Tensor]]:
        """A module may have assigned new tensors to its buffers."""
        return [
            (i, key, tensor)
            for i in sorted(self._broadcast)
            for key, value in self._snapshot.scopes[i].read().items()
            if value is not None
            and self._is_broadcast(i, key)
            and (tensor := _copies.memory_of(value)) is not None
        ]

    def _note_changes(self) -> Keys:
        changed = self._snapshot.changed()
        for i, keys in changed.items():
            self._snapshot.scopes[i].note_change(keys)
        return changed

    def _changes(self) -> Keys:
        changed = self._note_changes()
        if altered := self._watch.altered():
            ids = set(map(id, altered))
            for i, key, tensor in self._watched:
                if id(tensor) in ids and key not in changed.setdefault(i, []):
                    changed[i].append(key)
        return changed

    def _shared_among(self, keys: Keys) -> Keys:
        """Less the persistent buffers, which are broadcast whether or not they have changed."""
        return {
            i: [key for key in names if not self._is_broadcast(i, key)]
            for i, names in keys.items()
            if i in self._shared
        }

    def _all_saw_veto(self) -> bool:
        """Some may have seen a death instead, and one that has restarted since has seen nothing."""
        info = self._loop.info
        return info.members == self._saw_veto and len(info.contributors) == len(info.members)

    def _exchange(self, own: Changes, persistent: list[Tensor], rebound: bool) -> None:
        info, layout = self._loop.info, zlib.crc32(repr(self._layout).encode())
        summary = torch.tensor([self._has_samples(), bool(own), rebound, layout], device="cpu")
        summaries = summary.new_empty(len(info.members), len(summary))
        gather = _core.Operation(
            _core.Kind.all_gather, buffer_of(summary), outputs=[buffer_of(summaries)]
        )
        gather.blocking = True
        if not self._succeeds(gather):
            return
        has_samples, has_changes, have_rebound, layouts = zip(*summaries.tolist(), strict=True)
        root = min(info.contributors, key=lambda r: (-has_samples[r], -has_changes[r]))
        alike = len(set(layouts)) == 1
        self._needed_now = any(has_changes) or any(have_rebound) or not alike
        if not alike:
            described = self._snapshot.describe(self._all_persistent(self._changed))
            for name, entries in described.items():
                own.setdefault(name, {}).update(entries)
        elif persistent:
            self._broadcast_as_they_lie(persistent, root)
        theirs = self._send(own, root) if has_changes[root] or not alike else {}
        if root != info.rank:
            self._own, self._theirs = own, theirs

    def _all_persistent(self, changed: Keys) -> Keys:
        """With those that are None, or have just been deleted."""
        scopes = self._snapshot.scopes
        return {
            i: [
                key
                for key in [*scopes[i].read(), *changed.get(i, ())]
                if self._is_broadcast(i, key)
            ]
            for i in sorted(self._broadcast)
        }

    def _broadcast_as_they_lie(self, tensors: list[Tensor], root: int) -> None:
        packed, gpu = _copies.Packed(tensors), None
        for i, flat in enumerate(packed.flats):
            if flat.is_cuda:
                gpu = gpu or flat.device
                packed.flats[i] = flat = flat.to(gpu)
            self._loop.submit(_broadcast_of(flat, root))
        self._after = None if root == self._loop.info.rank else packed

    def _send(self, own: Changes, root: int) -> Changes:
        """Returns the root's, unless this is the root or the step fails."""
        sizes = torch.zeros(2, dtype=torch.int64, device="cpu")
        if is_root := root == self._loop.info.rank:
            flat = _tree.Flat("", own)
            text = torch.frombuffer(bytearray(flat.text.encode()), dtype=torch.uint8)
            message = torch.cat([text, *(leaf.memory.cpu() for leaf in flat.leaves)])
            sizes = sizes.new_tensor([len(text), len(message)])
        if not self._succeeds(_broadcast_of(sizes, root)):
            return {}
        offset, size = sizes.tolist()
        if not is_root:
            message = torch.empty(size, dtype=torch.uint8, device="cpu")
        if not self._succeeds(_broadcast_of(message, root)) or is_root:
            return {}
        description = message[:offset].numpy().tobytes().decode()
        specs, device_for = _tree.specs_in(description), self._registry.places().device_for
        leaves = [_tree.Leaf.to_fill(spec, None, device_for(spec)) for spec in specs]
        parts = message[offset:].split([len(leaf.memory) for leaf in leaves]) if leaves else ()
        for leaf, part in zip(leaves, parts, strict=True):
            leaf.memory.copy_(part)
        theirs: Changes = _tree.assemble(description, [leaf.tensor for leaf in leaves])
        return theirs

    def _succeeds(self, operation: _core.Operation) -> bool:
        error = self._loop.submit(operation).wait()
        # A blocking operation that is refused does not fail the step.
        if isinstance(error, BadArgumentError | UnsupportedError):
            raise error
        # A group that swallows errors shows them only in its status.
        return error is None and self._loop.core.error() is None

    def _adopt(self) -> None:
        if self._theirs or self._own:
            own = self._snapshot.keys_of(self._own)
            self._watch.restore(self._tensors_at(own))
            self._snapshot.revert(own)
            self._snapshot.apply(self._theirs)
            self._watch.expect_changes(self._tensors_at(self._snapshot.keys_of(self._theirs)))
        if self._after is not None:
            self._after.unpack()
        if self._changed:
            self._watch.expect_changes(self._tensors_at(self._changed))

    def _tensors_at(self, keys: Keys) -> list[Tensor]:
        return [tensor for i, key, tensor in self._watched if key in keys.get(i, ())]

    def _restore(self, all_attributes: bool, spared: Container[int] = ()) -> None:
        scopes, changed = self._snapshot.scopes, self._snapshot.changed()

        def goes_back(i: int) -> bool:
            return (all_attributes or scopes[i].is_buffers) and i not in spared

        for i, keys in changed.items():
            if goes_back(i):
                # The program may yet read an output, so one stays if there was nothing before it.
                now, old = scopes[i].read(), partial(self._snapshot.old, i)
                back = [key for key in keys if old(key) is not None or not is_output(now.get(key))]
                self._snapshot.revert({i: back})
        if self._before is not None:
            self._before.unpack()
        self._watch.restore(tensor for i, _, tensor in self._watched if goes_back(i))


def _broadcast_of(tensor: Tensor, root: int) -> _core.Operation:
    buffer = buffer_of(tensor)
    operation = _core.Operation(_core.Kind.broadcast, buffer, buffer, root=root)
    operation.blocking = tensor.is_cpu
    return operation
