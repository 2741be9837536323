"""The cache's transcript files, which earlier releases wrote as protobuf's JSON."""

import json

import pytest
from google.protobuf import json_format

from telecine_proto import pb
from telecine_server.asr.segments import SpeechSegment, dump_segments, load_segments


@pytest.mark.parametrize(
    "segments",
    [
        [],
        [SpeechSegment(0.0, 2.0, "From the start.")],
        [SpeechSegment(0.5, 1.234, 'Un "été" à 東京'), SpeechSegment(3599.98, 3600.0, "")],
    ],
)
def test_the_format_is_protobufs_json(segments):
    message = pb.TranscribeResponse(segments=map(vars, segments))
    released = json_format.MessageToJson(message)
    assert load_segments(released.encode()) == segments
    written = dump_segments(segments)
    assert json.loads(written) == json.loads(released)
    assert json_format.Parse(written, pb.TranscribeResponse()) == message


@pytest.mark.parametrize(
    "damaged", [b"", b'{"segments": [{"sta', b"\xff", b"[]", b'{"segments": 3}', b'{"other": 1}']
)
def test_a_damaged_file_is_refused(damaged):
    with pytest.raises(ValueError):
        load_segments(damaged)
