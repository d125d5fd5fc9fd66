"""Whether one member can repeat another's batches exactly, as it must to make up a share once some
gradients have been averaged. With dropout, two different draws would give the gradient of no loss.

That holds if they have the same torch.manual_seed and the same micro_batch. A lost member cannot
be asked, so all say it in the tally of each quorum's first step.
"""

from stayline._data._randomness import family
from stayline._step._loop import Loop, Participant

# Each shard's count of members, and the sums of their digests and of the squares of those.
_FIELDS = 3


class SeedCheck(Participant):
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._size = _FIELDS * loop.info.shard_count
        self._tally_at = loop.core.extend_tally(self._size)
        self._digest = 0
        self._alike: set[str] = set()

    @property
    def passes(self) -> bool:
        """For all members with which the open step has begun."""
        return self._alike.issuperset(self._loop.assigned.members)

    def describe(self, seed: int, micro_batch: int) -> None:
        self._digest = family(seed, micro_batch) % 2**24

    def before_vote(self) -> None:
        info, digest = self._loop.info, self._digest
        if info.membership_changed or not self._alike:
            place = self._tally_at + _FIELDS * info.shard
            self._loop.core.add_to_tally(place, [1, digest, digest**2])

    def end(self, committed: bool) -> None:
        if not committed or not self._loop.tally[self._tally_at]:
            return
        sums, members = self._loop.tally[self._tally_at :][: self._size], self._loop.info.members
        shards = zip(*(sums[i::_FIELDS] for i in range(_FIELDS)), strict=True)
        if sums[0] == len(members):
            # Only numbers that are all equal have no variance.
            alike = all(count * squares == total**2 for count, total, squares in shards)
            self._alike = set(members) if alike else set()
