"""Leave out the packets of a video that no sampled frame needs.

A frame depends only on packets since the last key frame. So once the last sampled frame before a key frame has been
decoded, the rest up to that key frame can go. The sampled frames stay exactly as they are.

This is done for H.264 and HEVC in MP4, QuickTime and Matroska files, whose packets say when their frames are shown.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

_MOST_HELD_BYTES = 2**25
_MOST_HELD_PACKETS = 1000
_FORMATS_WITH_TIMES = ("mov", "matroska")

IsSampled = Callable[[int, int], bool]  # whether a frame that is shown from one timestamp to another is sampled


class _Codec(NamedTuple):
    """Where a codec's headers say that decoding can start afresh. A packet is a series of NAL units."""

    length_size_at: int  # the byte of the stream's extradata that gives the size of each unit's length
    unit_type: Callable[[int], int]  # from a unit's first byte
    fresh_types: range


_CODECS = {
    "h264": _Codec(4, lambda byte: byte & 31, range(5, 6)),  # IDR
    "hevc": _Codec(21, lambda byte: byte >> 1 & 63, range(16, 22)),  # BLA, IDR and CRA
}


class PacketFilter:
    """Chooses the packets of one stream that are decoded."""

    def __init__(self, stream: Any, is_sampled: IsSampled) -> None:
        self._is_sampled = is_sampled
        self._codec = _CODECS.get(stream.codec_context.name)
        self._length_size = 0  # it stays 0 for a stream that is decoded whole
        extradata = stream.codec_context.extradata or b""
        has_times = stream.container.format.name.startswith(_FORMATS_WITH_TIMES)
        if self._codec and has_times and len(extradata) > self._codec.length_size_at and extradata[0] == 1:
            self._length_size = (extradata[self._codec.length_size_at] & 3) + 1

    def _starts_afresh(self, packet: Any) -> bool:
        """Whether decoding can start at a packet. A file also marks others as key frames, such as gradual refreshes."""
        if not (self._codec and packet.is_keyframe):
            return False
        data = memoryview(packet)
        start = self._length_size
        while start < len(data):
            if self._codec.unit_type(data[start]) in self._codec.fresh_types:
                return True
            start += int.from_bytes(data[start - self._length_size : start]) + self._length_size
        return False

    def _groups(self, packets: Iterable[Any]) -> Iterator[list[Any]]:
        """Cut the packets before each fresh start, and wherever a group would get too large to hold."""
        group: list[Any] = []
        size = 0
        for packet in packets:
            is_full = size > _MOST_HELD_BYTES or len(group) == _MOST_HELD_PACKETS
            if group and (is_full or self._starts_afresh(packet)):
                yield group
                group = []
                size = 0
            group.append(packet)
            size += packet.size
        yield group

    def _count_needed(self, group: list[Any], following: list[Any]) -> int:
        """Return how many of a group's packets are needed, from its start."""
        packets = [packet for packet in group + following if packet.size]
        if not self._starts_afresh(following[0]) or any(packet.pts is None for packet in packets):
            return len(group)
        if any(packet.size and packet.pts >= following[0].pts for packet in group):  # time runs backwards
            return len(group)
        starts = sorted(packet.pts for packet in packets if not packet.is_discard)
        sampled = {start for start, end in pairwise(starts) if self._is_sampled(start, end)} | set(starts[-1:])
        # Frames that come after a key frame, but are shown before it, may depend on the end of this group.
        if any(packet.pts in sampled and packet.pts < following[0].pts for packet in following):
            return len(group)
        return max((count for count, packet in enumerate(group, 1) if packet.pts in sampled), default=1)

    def needed(self, packets: Iterable[Any]) -> Iterator[Any | None]:
        """Yield the needed packets, with None where some are left out. There the decoder must be emptied and reset.

        If reading the packets fails, those before the failure are yielded first.
        """
        if not self._length_size:
            yield from packets
            return
        failures = []

        def until_failure() -> Iterator[Any]:
            try:
                yield from packets
            except Exception as error:
                failures.append(error)

        groups = self._groups(until_failure())
        group = next(groups)
        for index, following in enumerate(groups):
            # The first frame also stands for any time before it, so the first group is kept whole.
            count = self._count_needed(group, following) if index else len(group)
            yield from group[:count]
            if count < len(group):
                yield None
            group = following
        yield from group
        if failures:
            raise failures[0]
