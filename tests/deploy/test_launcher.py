"""deploy/ray-up.yaml."""

import json
import shlex
from importlib.resources import files as package_files

import botocore.session
import jsonschema
import pytest
from botocore.exceptions import ParamValidationError
from botocore.validate import validate_parameters

from tests.deploy import files


@pytest.fixture
def config():
    return files.documents("deploy/ray-up.yaml")[0]


def test_it_fits_rays_schema_and_a_misspelt_key_does_not(config):
    schema = json.loads((package_files("ray") / "autoscaler/ray-schema.json").read_text())
    # Ray leaves this part open, for each provider's own keys.
    schema["properties"]["provider"]["additionalProperties"] = False
    jsonschema.validate(config, schema)
    for path in [
        ("idle_timeout_minutes",),
        ("provider", "cache_stopped_nodes"),
        ("available_node_types", "gpu", "max_workers"),
    ]:
        with pytest.raises(jsonschema.ValidationError, match="Additional properties"):
            jsonschema.validate(files.misspelt(config, *path), schema)


def test_its_machines_fit_ec2s_own_model_and_a_misspelt_key_does_not(config):
    model = botocore.session.Session().get_service_model("ec2")
    request = model.operation_model("RunInstances").input_shape
    for node in config["available_node_types"].values():
        machine = {"MinCount": 1, "MaxCount": 1, **node["node_config"]}
        validate_parameters(machine, request)
        assert machine["InstanceType"] in request.members["InstanceType"].enum
        with pytest.raises(ParamValidationError, match="Unknown parameter"):
            validate_parameters(files.misspelt(machine, "BlockDeviceMappings", 0, "Ebs"), request)


def test_the_head_is_idle_and_the_workers_start_from_zero(config):
    from ray.scripts.scripts import start

    types = config["available_node_types"]
    assert not any(types.pop(config["head_node_type"])["resources"].values())
    assert [one["min_workers"] for one in types.values()] == [0, 0]
    assert sum(one["max_workers"] for one in types.values()) <= config["max_workers"]
    head, worker = (
        start.make_context(
            "start", shlex.split(config[f"{node}_start_ray_commands"][-1])[2:]
        ).params
        for node in ("head", "worker")
    )
    assert head["num_cpus"] == 0
    assert head["disable_usage_stats"]
    assert worker["address"] == f"$RAY_HEAD_IP:{head['port']}"
