import pytest
import torch

from telecine_server.models.config import ModelOptions
from telecine_server.models.registry import load_adapter


@pytest.fixture(scope="session")
def model(tiny_model):
    return load_adapter(str(tiny_model), torch.device("cpu"), ModelOptions("float32"))
