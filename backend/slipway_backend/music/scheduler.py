"""Takes songs through the generator together, and each window through the codec once it is full."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from slipway_backend.cores import Threads
from slipway_backend.decoder.step import BLOCK
from slipway_backend.generate.blocks import Blocks
from slipway_backend.meter import Abandoned
from slipway_backend.music.generator import MOST_SONGS
from slipway_backend.music.parts import Parts
from slipway_backend.music.song import Song
from slipway_backend.streams import Streams


class _Work(NamedTuple):
    action: Callable[[list[Song]], None]
    songs: list[Song]


class Scheduler(Streams[_Work]):
    """It has one stream. A song starts only when the cache has room for all of it."""

    def __init__(self, parts: Parts, core_locks: Path, threads: Threads) -> None:
        self._parts, self._blocks = parts, Blocks(parts.blocks)
        self._waiting: deque[Song] = deque()
        # Each with its `render`.
        self._running: dict[Song, Iterator[None]] = {}
        self._ended: dict[Song, Exception | None] = {}
        super().__init__(core_locks, replace(threads, streams=1))
        self.meter.cache_fill = self._blocks.share_lent

    @property
    def waiting_requests(self) -> int:
        return len(self._waiting)

    def add(self, song: Song) -> None:
        with self._changed:
            self._waiting.append(song)
            self._changed.notify()

    def _has_work(self) -> bool:
        return bool(self._running or self._waiting)

    def _take(self, idle_streams: int) -> _Work:
        self._admit()
        writing = [song for song in self._running if not song.is_written]
        # Given codes wait for the songs before them, or a flow of them would stop the generator.
        due = list(takewhile(lambda song: song.is_written, self._running))
        rendering = [s for s in self._running if s.can_render and (s.draft.prompt or s in due)]
        if rendering and not (self._parts.saves_memory and writing):
            return _Work(self._render, rendering[:1])
        if reading := [song for song in writing if song.draft.is_reading]:
            return _Work(self._read, reading[:1])
        return _Work(self._write, writing)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < MOST_SONGS:
            # Or a steady flow of new songs would keep the codec out for good.
            if self._parts.saves_memory and any(song.is_written for song in self._running):
                return
            song = self._waiting[0]
            rows = 0 if song.is_written else song.draft.rows
            if not (lent := self._blocks.lend(rows * -(-song.positions // BLOCK), ())):
                return
            song.draft.blocks = [lent[0][row::rows] for row in range(rows)]
            self._running[self._waiting.popleft()] = song.render(self._parts.codec)
            self.meter.start(song.queued_at)
            self.meter.add("input_tokens", len(song.draft.prompt))

    def _compute(self, work: _Work) -> None:
        try:
            work.action(work.songs)
        except Exception as error:
            self._ended |= dict.fromkeys(work.songs, error)

    def _read(self, songs: list[Song]) -> None:
        self._parts.generator().read(songs[0].draft)

    def _write(self, songs: list[Song]) -> None:
        frames = self._parts.generator().write([song.draft for song in songs])
        for song, frame in zip(songs, frames, strict=True):
            song.add(frame)
        self.meter.add("output_tokens", len(songs))
        self.meter.run(len(songs), MOST_SONGS)

    def _render(self, songs: list[Song]) -> None:
        try:
            next(self._running[songs[0]])
        except StopIteration:
            self._ended[songs[0]] = None

    def _finish(self, work: _Work) -> None:
        with self._changed:
            everyone = [*self._running, *self._waiting]
        gone = {song: Abandoned() for song in everyone if song.cancelled()}
        ended, self._ended = gone | self._ended, {}
        with self._changed:
            for song in everyone:
                while song.draft.blocks and (song.is_written or song in ended):
                    self._blocks.give_back(song.draft.blocks.pop())
                if song in ended and not self._running.pop(song, None):
                    self._waiting.remove(song)
        for song, error in ended.items():
            try:
                if error:
                    raise error
                song.answer.set_result(song.result())
            except Exception as failure:
                song.answer.set_exception(failure)
