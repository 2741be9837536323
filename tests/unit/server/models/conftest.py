import pytest
import torch

from telecine_server.models.family import ModelOptions
from telecine_server.models.load import load_family


@pytest.fixture(scope="session")
def family(tiny_model):
    return load_family(str(tiny_model), torch.device("cpu"), ModelOptions("float32"))
