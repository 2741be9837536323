from dataclasses import FrozenInstanceError

import pytest

from telecine_server.errors import InvalidRequest
from tests.support.media import plain_index
from tests.support.plans import adapter_of


def test_every_part_is_frozen(model):
    for part in model, model.config, model.template, model.planner, model.tower:
        with pytest.raises(FrozenInstanceError):
            setattr(part, next(iter(vars(part))), None)


def test_an_engine_that_takes_only_images_gets_frames_as_images(checkpoint):
    model, index = adapter_of(checkpoint("llava_onevision")), plain_index([0, 10, 20])
    limited = model.limited_to({"image", "audio"})
    assert (model.modalities, limited.modalities) == ({"image", "video"}, {"image"})
    layouts = [each.planner.video_layout(index, [0, 2], (48, 64)) for each in (model, limited)]
    assert [layout.as_images for layout in layouts] == [0, 2]
    with pytest.raises(InvalidRequest, match="takes no videos"):
        model.limited_to(set()).planner.video_layout(index, [0], (48, 64))
