import pytest

from tests.models.contract.variants import build_model


@pytest.fixture
def model(request):
    return build_model(request.param)
