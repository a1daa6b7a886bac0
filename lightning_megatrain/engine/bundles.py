"""Uploads a block's small weights, such as norms, biases and adapters, in one parcel."""

import weakref
from collections import deque
from typing import TYPE_CHECKING

from ..memory.link import Upload
from ..memory.parcels import Parcels

if TYPE_CHECKING:
    from .weight import Source

_HELD = 3
"""Bundles: that of the running block, and those that are prefetched."""


class Bundles:
    def __init__(self, parcels: Parcels) -> None:
        self._parcels = parcels
        self._small: dict[object, weakref.WeakKeyDictionary[Source, None]] = {}
        """By block, all that have been fetched."""
        self._held: deque[list[Upload]] = deque(maxlen=_HELD)

    def upload(self, source: "Source") -> Upload | None:
        """Start on this weight and its small neighbours. None if it should travel alone."""
        weight = source.weight
        if weight.store is not None or weight.block is None or not self._parcels.is_small(source.nbytes):
            return None
        neighbours = self._small.setdefault(weight.block, weakref.WeakKeyDictionary())
        neighbours[source] = None
        members, room = [source], self._parcels.capacity - source.nbytes
        for other in list(neighbours):
            if other is not source and other.nbytes <= room and other.can_join_bundle():
                members.append(other)
                room -= other.nbytes
        if len(members) == 1:
            return None
        uploads = self._parcels.upload([member.weight.to_upload(member.dtype) for member in members])
        for member, upload in zip(members, uploads, strict=True):
            member.arrives_in(upload)
        self._held.append(uploads)
        return uploads[0]

    def release(self) -> None:
        self._held.clear()
