from importlib.util import find_spec

import pytest

from tests.conftest import REAL_MODEL

if not (find_spec("fastapi") and find_spec("openai")):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """A random model with 1,024 positions and two adapters."""
    from tests.server import models, running

    folder, adapters = models.with_adapters(tmp_path_factory.mktemp("served"))
    with running.serve(folder, adapters=adapters, served_name="tiny", max_body_bytes=1_000_000) as server:
        yield server


@pytest.fixture(scope="package")
def thinker(tmp_path_factory):
    from tests.server import models, running

    with running.serve(models.thinker(tmp_path_factory.mktemp("thinker"))) as server:
        yield server


@pytest.fixture(scope="package")
def scripted_folder(tmp_path_factory):
    from tests.server import models

    return models.scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="package")
def scripted(scripted_folder):
    """A model with Llama 3.1's tokens that follows a script, served one sequence at a time behind a key."""
    from tests.server import models, running

    settings = {"served_name": models.LLAMA, "api_key": "sesame", "stream_special_tokens": True}
    with running.serve(scripted_folder, max_batch_size=1, max_queue=3, **settings) as server:
        yield server


@pytest.fixture(scope="package")
def real():
    from tests.server import running

    with running.serve(REAL_MODEL) as server:
        yield server
