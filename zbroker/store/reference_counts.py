"""Counts the queues that reference each stored message."""

from typing import final

from pyroaring import BitMap64


@final
class ReferenceCounts:
    """Reference counts by store id, with one bitmap for each binary digit, so a range with one count is compact."""

    def __init__(self) -> None:
        self.live_ids = BitMap64()  # referenced by at least one queue
        self.newly_dead_ids = BitMap64()  # cleared by the compactor
        self._bit_planes: list[BitMap64] = []  # the binary digits of (count - 1)

    def add_range(self, first_id: int, end_id: int, reference_count: int) -> None:
        self.live_ids.add_range(first_id, end_id)
        for bit in range((reference_count - 1).bit_length()):
            if bit == len(self._bit_planes):
                self._bit_planes.append(BitMap64())
            if (reference_count - 1) >> bit & 1:
                self._bit_planes[bit].add_range(first_id, end_id)

    def increment(self, store_ids: BitMap64) -> None:
        carry = store_ids & self.live_ids
        self.live_ids |= store_ids
        for plane in self._bit_planes:
            if not carry:
                return
            overflow = carry & plane
            plane ^= carry
            carry = overflow
        if carry:
            self._bit_planes.append(carry)

    def decrement(self, store_ids: BitMap64) -> None:
        dead_ids = store_ids
        if self._bit_planes:
            borrow = BitMap64()
            for plane in self._bit_planes:
                borrow |= store_ids & plane
            dead_ids = store_ids - borrow
            for plane in self._bit_planes:
                if not borrow:
                    break
                plane ^= borrow
                borrow &= plane
        self.live_ids -= dead_ids
        self.newly_dead_ids |= dead_ids
