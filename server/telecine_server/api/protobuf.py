"""Converts between the protocol's messages and the server's core types."""

from dataclasses import fields
from itertools import count
from typing import Any

from google.protobuf.message import Message as ProtobufMessage

from telecine_media.frame_sampling import FramePlan, FrameSampling
from telecine_proto import __version__, pb
from telecine_server import core
from telecine_server.errors import InvalidRequest, naming_media

_ROLES: dict[int, core.Role] = {
    pb.ROLE_UNSPECIFIED: "user",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_SYSTEM: "system",
}
_SAMPLING_FIELDS = {field.name for field in fields(core.SamplingParams)}


def decode_request(query: pb.Query) -> core.Request:
    given = _set_fields(query)
    sampling = {name: value for name, value in given.items() if name in _SAMPLING_FIELDS}
    return core.Request(
        messages=_decode_messages(query),
        sampling=core.SamplingParams(**sampling),
        max_tokens=given.get("max_tokens"),
        stop=tuple(query.stop),
        logprobs=given.get("logprobs"),
        choices=tuple(query.choices),
        thinking=given.get("thinking"),
        template_options={
            name: _decode_option(value) for name, value in query.template_options.items()
        },
        return_prompt_token_ids=query.return_prompt_token_ids,
        cache_salt=query.cache_salt,
    )


def _decode_messages(query: pb.Query) -> list[core.Message]:
    core.check_part_count(sum(len(message.parts) for message in query.messages))
    contents = [part.WhichOneof("content") for message in query.messages for part in message.parts]
    num_media, positions = len(contents) - contents.count("text"), count()

    def decode_part(part: pb.Part) -> str | core.MediaPart:
        if part.HasField("text"):
            return part.text
        with naming_media(next(positions), num_media):
            if part.HasField("image"):
                return core.ImagePart(decode_source(part.image))
            return decode_video(part.video)

    messages = []
    for number, message in enumerate(query.messages, 1):
        if message.role not in _ROLES:
            raise InvalidRequest(f"message {number} has the unknown role {message.role}")
        if not message.parts or not all(part.WhichOneof("content") for part in message.parts):
            raise core.empty_message(number)
        messages.append(core.Message(_ROLES[message.role], [*map(decode_part, message.parts)]))
    return messages


def decode_source(media: pb.Media) -> core.MediaSource:
    match media.WhichOneof("source"):
        case "id":
            return core.MediaId(media.id)
        case "path":
            return core.MediaPath(media.path)
    raise InvalidRequest("an image or video has neither a media id nor a path")


def decode_video(video: pb.Video) -> core.VideoPart:
    sampling = _set_fields(video)
    sampling["times"] = tuple(video.times)
    sampling.pop("media", None)
    return core.VideoPart(decode_source(video.media), FrameSampling(**sampling))


def _decode_option(value: Any) -> Any:
    """The protocol has one kind of number, and templates expect whole ones to be integers."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _set_fields(message: ProtobufMessage) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def encode_result(result: core.Result) -> pb.Answer:
    receipt = dict(vars(result.receipt))
    receipt["media"] = map(_encode_media_receipt, result.receipt.media)
    return pb.Answer(
        text=result.text,
        thinking=result.thinking,
        finish_reason=pb.FinishReason.Value(f"FINISH_REASON_{result.finish_reason.upper()}"),
        choice_probabilities=[
            pb.ChoiceProbability(choice=choice, probability=probability)
            for choice, probability in result.choice_probabilities.items()
        ],
        logprobs=map(_encode_logprob, result.logprobs),
        receipt=pb.Receipt(**receipt),
    )


def _encode_media_receipt(receipt: core.MediaReceipt) -> pb.MediaReceipt:
    return pb.MediaReceipt(
        media_id=receipt.media_id,
        plan=encode_frame_plan(receipt.plan) if receipt.plan else None,
        visual_tokens=receipt.visual_tokens,
        visual_cache=pb.VisualCache.Value(f"VISUAL_CACHE_{receipt.visual_cache.upper()}"),
        decoder=receipt.decoder,
    )


def _encode_logprob(logprob: core.TokenLogprob) -> pb.TokenLogprob:
    return pb.TokenLogprob(
        token_id=logprob.token_id,
        text=logprob.text,
        logprob=logprob.logprob,
        likeliest=map(_encode_logprob, logprob.likeliest),
    )


def encode_frame_plan(plan: FramePlan) -> pb.FramePlan:
    return pb.FramePlan(**vars(plan))


def encode_server_info(info: core.ServerInfo) -> pb.GetServerInfoResponse:
    return pb.GetServerInfoResponse(version=__version__, **vars(info))
