"""Converts between the client's types and the protocol's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import grpc

from telecine.errors import NotSentError, RequestError
from telecine.types import (
    QUERY_DEFAULTS,
    Answer,
    FramePlan,
    Image,
    MediaReceipt,
    Part,
    Query,
    Receipt,
    ServerInfo,
    Source,
    SpeechSegment,
    TokenLogprob,
    Transcript,
    Video,
)
from telecine_proto import REQUEST_ID_TRAILER, pb

Media = Mapping[Source, pb.Media]

_MAX_QUERY_BYTES = 4 * 2**20 - 1024  # gRPC's limit, less room for the request around a query.
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


@contextmanager
def _encoding_errors(what: str) -> Iterator[None]:
    """Raises protobuf's refusal of a value as RequestError."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise RequestError("INVALID_ARGUMENT", f"{what} cannot be sent: {error}") from error


def encode_query(query: Query, media: Media, default_salt: str = "") -> pb.Query:
    for name, texts in ("choices", query.choices), ("stop", query.stop):
        if isinstance(texts, str) and texts:
            raise RequestError("INVALID_ARGUMENT", f"{name} takes a list of strings, not one")
    with _encoding_errors("the query"):
        encoded = pb.Query(
            cache_salt=default_salt,
            messages=[
                pb.Message(
                    role=pb.Role.Value(f"ROLE_{message.role.upper()}"),
                    parts=[_encode_part(part, media) for part in message.parts],
                )
                for message in query.messages
            ],
        )
    # Each option has the same name and default in the protocol, so only changed ones are set.
    for name, default in QUERY_DEFAULTS.items():
        value = getattr(query, name)
        if type(value) is not type(default) or value != default:
            with _encoding_errors(name):
                encoded.MergeFrom(pb.Query(**{name: value}))
    # It is refused here, because gRPC would end the whole stream that the query travels on.
    size = encoded.ByteSize()
    if size > _MAX_QUERY_BYTES:
        raise RequestError("INVALID_ARGUMENT", f"the prompt is too long: {size} bytes, over 4 MiB")
    return encoded


def _encode_part(part: Part, media: Media) -> pb.Part:
    if isinstance(part, Video):
        return pb.Part(video=encode_video(part, media))
    if isinstance(part, Image):
        return pb.Part(image=media[part.source])
    if isinstance(part, str):
        return pb.Part(text=part)
    raise TypeError(f"a part is a str, Image or Video, not a {type(part).__name__}")


def encode_video(video: Video, media: Media) -> pb.Video:
    with _encoding_errors("the video's sampling"):
        return pb.Video(media=media[video.source], **sampling_fields(video))


def sampling_fields(video: Video) -> dict[str, Any]:
    """Returns a video's frame sampling options, by their names in the protocol."""
    if video.rule not in ("even", "video-mme"):
        raise ValueError(f"the rule is even or video-mme, not {video.rule!r}")
    if video.rule != "even" and (video.frames is None or video.fps is not None):
        raise RequestError("INVALID_ARGUMENT", "the video-mme rule needs frames, and no fps")
    return {
        "frame_count": video.frames,
        "fps": video.fps,
        "segment_middles": video.rule == "video-mme",
        "times": video.times,
        "start": video.start,
        "end": video.end,
        "max_pixels": video.max_pixels,
        "snap_to_keyframes": video.keyframes,
        "square_pixels": video.square_pixels,
    }


def decode_plan(plan: pb.FramePlan) -> FramePlan:
    return FramePlan(
        frame_indices=list(plan.frame_indices),
        timestamps=list(plan.timestamps),
        frame_count=plan.frame_count,
        duration_seconds=plan.duration_seconds,
        width=plan.width,
        height=plan.height,
    )


def decode_transcript(response: pb.TranscribeResponse) -> Transcript:
    segments = [SpeechSegment(each.start, each.end, each.text) for each in response.segments]
    return Transcript(segments, response.model, response.model_digest)


def encode_preview(
    media: pb.Media, frame_indices: Sequence[int], max_side: int
) -> pb.PreviewFramesRequest:
    with _encoding_errors("the preview's frames and size"):
        return pb.PreviewFramesRequest(media=media, frame_indices=frame_indices, max_side=max_side)


def decode_answer(answer: pb.Answer) -> Answer:
    receipt = answer.receipt
    media = [
        MediaReceipt(
            media_id=item.media_id,
            plan=decode_plan(item.plan) if item.HasField("plan") else None,
            visual_tokens=item.visual_tokens,
            visual_cache=_last_word(pb.VisualCache.Name(item.visual_cache)),
            decoder=item.decoder,
        )
        for item in receipt.media
    ]
    return Answer(
        text=answer.text,
        finish_reason=_last_word(pb.FinishReason.Name(answer.finish_reason)),
        choice_probabilities={
            each.choice: each.probability for each in answer.choice_probabilities
        },
        receipt=Receipt(
            prompt_tokens=receipt.prompt_tokens,
            cached_prompt_tokens=receipt.cached_prompt_tokens,
            generated_tokens=receipt.generated_tokens,
            media=media,
            stage_seconds=dict(sorted(receipt.stage_seconds.items())),
            sampler=receipt.sampler,
            prompt_token_ids=list(receipt.prompt_token_ids),
        ),
        logprobs=[_decode_logprob(token) for token in answer.logprobs],
        thinking=answer.thinking,
    )


def _decode_logprob(token: pb.TokenLogprob) -> TokenLogprob:
    likeliest = [_decode_logprob(other) for other in token.likeliest]
    return TokenLogprob(token.token_id, token.text, token.logprob, likeliest)


def _last_word(enum_name: str) -> str:
    return enum_name.rpartition("_")[2].lower()


def decode_info(info: pb.GetServerInfoResponse) -> ServerInfo:
    return ServerInfo(
        version=info.version,
        model=info.model,
        model_digest=info.model_digest,
        engine=info.engine,
        device=info.device,
        dtype=info.dtype,
        vision_dtype=info.vision_dtype,
        max_model_len=info.max_model_len,
        decoders=list(info.decoders),
        model_revision=info.model_revision,
        modalities=list(info.modalities),
        options=dict(sorted(info.options.items())),
        library_versions=dict(sorted(info.library_versions.items())),
        replicas=list(info.replicas),
    )


def decode_failure(failure: pb.Failure) -> RequestError:
    code = _CODE_NAMES.get(failure.code, "UNKNOWN")
    return RequestError(code, failure.message, failure.request_id)


@contextmanager
def grpc_errors(address: str) -> Iterator[None]:
    """Raises gRPC's errors as RequestError."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        message = error.details() or error.code().name
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            message = f"the server at {address} is unavailable: {message}"
            if "failed to connect to all addresses" in message:
                raise NotSentError(error.code().name, message) from None
        request_id = str(dict(error.trailing_metadata() or ()).get(REQUEST_ID_TRAILER, ""))
        raise RequestError(error.code().name, message, request_id) from None
