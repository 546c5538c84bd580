import os
import re

import boto3
import pytest

from evalray.data.filesystem import S3Path
from tests.runs.seaweed import KEY, SECRET, seaweed


@pytest.fixture(scope="package")
def running_store():
    with seaweed() as relay:
        relay.client = boto3.Session(KEY, SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=relay.url
        )
        for bucket in ("audits", "public"):
            relay.client.create_bucket(Bucket=bucket)
        # The first write waits until the server's parts have found one another.
        relay.client.put_object(Bucket="audits", Key="ready", Body=b"ready" * 1000)
        yield relay


@pytest.fixture
def store(running_store, monkeypatch, tmp_path):
    """seaweedfs, as the only thing that the AWS variables name."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        "ENDPOINT_URL": running_store.url,
        "EC2_METADATA_SERVICE_ENDPOINT": running_store.url,
        "ACCESS_KEY_ID": KEY,
        "SECRET_ACCESS_KEY": SECRET,
        "CONFIG_FILE": tmp_path / "no-config",
        "SHARED_CREDENTIALS_FILE": tmp_path / "no-credentials",
        "MAX_ATTEMPTS": 2,
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", str(value))
    running_store.requests.clear()
    running_store.fault = lambda _: None
    return running_store


@pytest.fixture
def prefix(store, tmp_path):
    """A place in a bucket that is this test's own."""
    return S3Path("audits", re.sub(r"\W", "-", tmp_path.name))
