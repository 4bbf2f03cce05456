"""An index of the consumers that wait for a message to match their selectors."""

from typing import final

from zbroker.eventloop.time_slice import TimeSlice
from zbroker.model.selector import SelectorIndex
from zbroker.queue.paged_list import PagedList, PageState
from zbroker.queue.queue_consumer import QueueConsumer


@final
class IdleConsumerIndex:
    """Holds consumers that have scanned the whole backlog, and examines each new message once for all of them.

    No message between an indexed consumer's cursors and this index's `cursors` matches its selector.
    """

    def __init__(self, paged_lists: list[PagedList]) -> None:
        self._paged_lists = paged_lists
        self._selectors: SelectorIndex[QueueConsumer] = SelectorIndex()
        self.consumers: dict[QueueConsumer, None] = {}
        self.cursors: list[int] = []

    def try_add(self, consumer: QueueConsumer, paged_lists: list[PagedList]) -> bool:
        """`consumer` must have reached the end of `paged_lists`. Return whether it could be indexed."""
        index_keys = None if consumer.selector is None else consumer.selector.index_keys
        if index_keys is None or consumer.has_skipped_messages():
            return False
        if not self.consumers:
            self._paged_lists = paged_lists
            self.cursors = [paged_list.end_position for paged_list in paged_lists]
        self.consumers[consumer] = None
        self._selectors.add(consumer, index_keys)
        return True

    def discard(self, consumer: QueueConsumer, paged_lists: list[PagedList]) -> None:
        """Remove `consumer` if it is indexed, and advance its cursors past the messages examined for it."""
        if consumer not in self.consumers:
            return
        assert consumer.selector is not None
        assert consumer.selector.index_keys is not None
        del self.consumers[consumer]
        self._selectors.remove(consumer, consumer.selector.index_keys)
        if paged_lists is self._paged_lists:
            for list_index, position in enumerate(self.cursors):
                consumer.cursors[list_index] = max(consumer.cursors[list_index], position)

    def remove_matching(
        self, paged_lists: list[PagedList], time_slice: TimeSlice, removed: list[QueueConsumer]
    ) -> bool:
        """Move the consumers that a new message may match to `removed`. Return False if `time_slice` expired."""
        if paged_lists is not self._paged_lists:  # the policy changed
            self._remove_all(paged_lists, removed)
            return True
        for list_index, paged_list in enumerate(paged_lists):
            for page_index in range(paged_list.find_page_index(self.cursors[list_index]), len(paged_list.pages)):
                page = paged_list.pages[page_index]
                if page.state is not PageState.RESIDENT:  # the consumers load it
                    self._remove_all(paged_lists, removed)
                    return True
                start_position = max(self.cursors[list_index], page.start_position + page.head_slot)
                for position in range(start_position, page.end_position):
                    message = page.slots[position - page.start_position]
                    if message is not None:
                        for consumer in self._selectors.find_candidates(message):
                            self.discard(consumer, paged_lists)
                            removed.append(consumer)
                    self.cursors[list_index] = position + 1
                    if not self.consumers:
                        return True
                    if message is not None and time_slice.charge(
                        self._selectors.get_lookup_cost() + (message.envelope.get_size_bytes() >> 6)
                    ):
                        return False
            self.cursors[list_index] = paged_list.end_position
        return True

    def _remove_all(self, paged_lists: list[PagedList], removed: list[QueueConsumer]) -> None:
        for consumer in list(self.consumers):
            self.discard(consumer, paged_lists)
            removed.append(consumer)
