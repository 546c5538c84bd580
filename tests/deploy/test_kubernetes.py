import shlex

import pytest
import yaml
from kubernetes_validate import ValidationError

from evalray.errors import InputError
from evalray.serve import ServeSettings
from tests.deploy import files

each_kind = pytest.mark.parametrize("kind", files.RAY_OBJECTS)
# No definition of these two is at hand. The fields in use are as in KubeRay's Go types.
OWN_FIELDS = {
    "RayJob": {
        "entrypoint": str,
        "backoffLimit": int,
        "shutdownAfterJobFinishes": bool,
        "ttlSecondsAfterFinished": int,
        "rayClusterSpec": dict,
        "submitterPodTemplate": dict,
    },
    "RayService": {"serveConfigV2": str, "rayClusterConfig": dict},
}


@pytest.fixture
def kuberay(real_data):
    path = real_data / "kuberay/ray.io_rayclusters.yaml.gz"
    if not path.exists():
        pytest.skip(f"KubeRay's definition of a RayCluster is not at {path}")
    return files.kuberay_validator(path)


@each_kind
def test_the_cluster_fits_kuberays_definition_and_a_misspelt_key_does_not(kind, kuberay):
    cluster = files.as_cluster(files.cluster_spec(kind))
    kuberay.validate(cluster)
    container = ("workerGroupSpecs", 0, "template", "spec", "containers", 0)
    for path in [("enableInTreeAutoscaling",), ("authOptions", "secretName"), (*container, "env")]:
        (error,) = kuberay.iter_errors(files.misspelt(cluster, "spec", *path))
        assert f"'{path[-1][:-1]}' was unexpected" in error.message


@each_kind
def test_what_surrounds_the_cluster(kind):
    content = files.ray_object(kind)
    spec = content.pop("spec")
    name = content["metadata"]["name"]
    assert content == {"apiVersion": "ray.io/v1", "kind": kind, "metadata": {"name": name}}
    if kind in OWN_FIELDS:
        assert {key: type(value) for key, value in spec.items()} == OWN_FIELDS[kind]


def test_plain_objects_fit_kubernetes_schemas_and_a_misspelt_key_does_not():
    (volume,) = files.documents("deploy/volume.yaml")
    _, service, redis = files.documents("deploy/rayservice.yaml")
    submitter = files.ray_object("RayJob")["spec"]["submitterPodTemplate"]
    for content in (volume, service, redis, {"apiVersion": "v1", "kind": "Pod", **submitter}):
        files.check_kubernetes(content)
    path = ("spec", "template", "spec", "containers", 0, "volumeMounts")
    with pytest.raises(ValidationError, match="volumeMount"):
        files.check_kubernetes(files.misspelt(redis, *path))


@each_kind
def test_rays_autoscaler_sees_an_idle_head_and_the_groups_that_evalray_is_told_of(kind):
    from ray.autoscaler._private.kuberay import autoscaling_config
    from ray.scripts.scripts import start

    spec = files.cluster_spec(kind)
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(files.as_cluster(spec))
    types = config["available_node_types"]
    for one in types.values():
        one["resources"] = {k: n for k, n in one["resources"].items() if n and k != "memory"}
        assert one["min_workers"] == 0
    assert types.pop(config["head_node_type"])["resources"] == {}
    told = files.variables(files.pods(spec)[0]["spec"]["containers"][0])["EVALRAY_NODE_TYPES"]
    assert yaml.safe_load(told) == {
        name: {key: one[key] for key in ("resources", "max_workers")} for name, one in types.items()
    }
    # The schema allows any key here.
    flags = {flag for option in start.params for flag in option.opts}
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        assert {f"--{key}" for key in group["rayStartParams"]} <= flags


@each_kind
def test_every_pod_is_unprivileged_and_has_its_volumes_and_secrets(kind):
    spec = files.cluster_spec(kind)
    assert spec["authOptions"]["mode"] == "token"
    (volume,) = files.documents("deploy/volume.yaml")
    for pod in (template["spec"] for template in files.pods(spec)):
        (container,) = pod["containers"]
        security, given = pod["securityContext"], files.variables(container)
        assert security["runAsNonRoot"]
        assert security["runAsUser"] == security["fsGroup"] == 1000
        volumes = {one["name"]: one for one in pod["volumes"]}
        mounts = {one["mountPath"]: volumes[one["name"]] for one in container["volumeMounts"]}
        assert mounts["/data"]["persistentVolumeClaim"]["claimName"] == volume["metadata"]["name"]
        assert mounts["/dev/shm"]["emptyDir"] == {"medium": "Memory"}
        kept = "EVALRAY_CACHE" if kind == "RayService" else "EVALRAY_OUTPUT_ROOT"
        assert all(given[name].startswith("/data") for name in ("HF_HOME", kept))
        assert (given["EVALRAY_DEVICE"], given["RAY_USAGE_STATS_ENABLED"]) == ("cuda", "0")
        secrets = [name for name in given if name.endswith(("_TOKEN", "_KEY", "_PASSWORD"))]
        assert len(secrets) == (4 if kind == "RayService" else 1)
        assert all("secretKeyRef" in given[name] for name in secrets)


def test_the_job_is_a_command_that_fits_its_cluster():
    settings = files.settings_of(shlex.split(files.ray_object("RayJob")["spec"]["entrypoint"]))
    gpus = files.cluster_spec("RayJob")["workerGroupSpecs"][0]["maxReplicas"]
    assert settings.workers == f"1:{gpus}"
    assert not settings.overwrite


def check_serve_config(config):
    from ray.serve.schema import ServeDeploySchema

    # Ray passes over keys that it does not know.
    schema = ServeDeploySchema.model_validate(config, extra="forbid")
    (application,) = schema.applications
    assert application.import_path == "evalray.serve:build"
    return ServeSettings.parse(application.args)


def test_the_serve_config_fits_rays_schema_and_ours_and_a_misspelt_key_does_not():
    service, redis, _ = files.documents("deploy/rayservice.yaml")
    config = yaml.safe_load(service["spec"]["serveConfigV2"])
    settings = check_serve_config(config)
    address = f"{redis['metadata']['name']}:{redis['spec']['ports'][0]['port']}"
    assert settings.blocklist == f"redis://{address}/0"
    assert not settings.no_auth

    with pytest.raises(ValueError, match="Extra inputs"):
        check_serve_config(files.misspelt(config, "applications", 0, "route_prefix"))
    with pytest.raises(InputError, match="Did you mean 'workers'"):
        check_serve_config(files.misspelt(config, "applications", 0, "args", "workers"))
