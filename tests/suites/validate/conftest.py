import pytest

from tests.suites.validate.tasks import write_tasks


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))
