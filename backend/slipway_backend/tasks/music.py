"""`music`: a song from lyrics and tags, whole or window by window."""

import secrets
from concurrent.futures import Future

import numpy as np

from slipway import composing, sampling, wire
from slipway.errors import InvalidRequest, Overloaded
from slipway.wire import Request, Tensors
from slipway_backend.decoder.step import BLOCK
from slipway_backend.manifest import Record
from slipway_backend.music import budget
from slipway_backend.music.generator import Codes
from slipway_backend.music.layout import ESTIMATOR, GENERATOR, CodecLayout, GeneratorLayout
from slipway_backend.music.parts import Parts
from slipway_backend.music.prompt import Prompts
from slipway_backend.music.scheduler import Scheduler
from slipway_backend.music.song import Song
from slipway_backend.tasks import Cancelled, Emit, Resources

TOKENIZER = "tokenizer.json"
_MOST_TRACED_LOGITS = 1 << 23


class Settings(Record):
    generator: GeneratorLayout
    codec: CodecLayout
    sizes: budget.Sizes
    generator_mb: int | None = None
    codec_mb: int | None = None
    memory_saver: bool = False
    # New requests are refused while this many wait.
    queue_requests: int


class Music:
    def __init__(self, resources: Resources, settings: Settings) -> None:
        self._settings, self._layouts = settings, (settings.generator, settings.codec)
        self._prompts = Prompts(resources.folder / TOKENIZER, settings.generator)
        stored = {role: own.weights.precision for role, own in resources.compilers.items()}
        budget.check_codec(settings.codec, settings.sizes, stored[ESTIMATOR], settings.codec_mb)
        blocks = budget.cache_blocks(
            settings.generator, settings.sizes, stored[GENERATOR], settings.generator_mb
        )
        self._positions = min(settings.generator.backbone.max_positions, blocks // 2 * BLOCK)
        parts = Parts(resources.compilers, *self._layouts, blocks, settings.memory_saver)
        self._scheduler = Scheduler(parts, resources.core_locks, resources.threads)
        self.meter = self._scheduler.meter
        self.meter.queue_fill = lambda: self._scheduler.waiting_requests / settings.queue_requests

    def submit(self, request: Request, cancelled: Cancelled, emit: Emit) -> Future[Tensors]:
        if (waiting := self._scheduler.waiting_requests) >= self._settings.queue_requests:
            raise Overloaded(f"{wire.QUEUE_FULL}: {waiting:,} songs wait. Try again later.")
        inputs = request.inputs
        lyrics, tags = _text(inputs, "lyrics"), _text(inputs, "tags")
        listed = inputs["options"][0] if "options" in inputs else b""
        options = composing.check(sampling.from_json("options", listed or b"{}"))
        options = {**composing.DEFAULTS, "seed": secrets.randbits(32), **options}
        given = self._codes(inputs["codes"]) if "codes" in inputs else None
        length = composing.frames(options["seconds"]) if given is None else len(given)
        has_text, traces_logits = bool((lyrics + tags).strip()), options.get("trace") == "logits"
        if not has_text and (given is None or traces_logits):
            raise InvalidRequest("The lyrics and tags are both empty. Give at least one.")
        if has_text and given is not None and not traces_logits:
            raise InvalidRequest("codes take the place of lyrics and tags. Give one or the other.")
        prompt = self._prompts.encode(tags, lyrics) if has_text else []
        self._check_length(len(prompt), length, traces_logits)
        is_streamed = "stream" in inputs and inputs["stream"][0]
        song = Song(
            self._layouts, options, prompt, length, given, emit if is_streamed else None, cancelled
        )
        self._scheduler.add(song)
        return song.answer

    def close(self) -> None:
        self._scheduler.close()

    def _codes(self, codes: Codes) -> Codes:
        books, table = self._settings.generator.books, self._settings.codec.codes
        if len(codes) != books or not codes.size:
            raise InvalidRequest(
                f"codes has the shape {[*codes.shape]}; it must be [{books}, frames]."
            )
        if not 0 <= codes.min() <= codes.max() < table:
            raise InvalidRequest(
                f"codes has a value outside the codec's table, 0 to {table - 1:,}."
            )
        return np.array(codes.T)

    def _check_length(self, tokens: int, frames: int, traces_logits: bool) -> None:
        layout = self._settings.generator
        if tokens + frames > (most := self._positions if tokens else layout.backbone.max_positions):
            room = (most - tokens - 1) * composing.FRAME_MS / 1000
            remedy = f"That leaves {room:g} seconds." if room > 0 else "Shorten the lyrics."
            raise InvalidRequest(
                f"The lyrics and tags have {tokens:,} tokens and the song has {frames:,} frames; "
                f"the limit is {most:,} together. {remedy}"
            )
        if traces_logits and frames > (most := _MOST_TRACED_LOGITS // layout.books // layout.codes):
            raise InvalidRequest(f"The song has {frames:,} frames; logits are traced for {most:,}.")


def _text(inputs: Tensors, name: str) -> str:
    content: bytes = inputs[name][0] if name in inputs else b""
    wire.check_text_size(name, content)
    return wire.decode_text(name, content)


def load(resources: Resources) -> Music:
    return Music(resources, Settings(**resources.settings))
