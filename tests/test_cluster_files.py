"""cluster.yaml and cluster-lab.yaml, through Ray's own code. AWS is mocked, and nothing starts."""

import json
import os
import re
import socket
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import yaml

from pcmil.cluster.capacity import Node, startable
from pcmil.cluster.mlflow_server import Copy
from pcmil.cluster.remote import head_of
from pcmil.errors import PcmilError

CHECKOUT = Path(__file__).parents[1]
AWS, LAB = (
    yaml.safe_load((CHECKOUT / n).read_text()) for n in ("cluster.yaml", "cluster-lab.yaml")
)
REGION = AWS["provider"]["region"]
SSH_FROM = "203.0.113.7/32"


@pytest.mark.parametrize("config", [AWS, LAB], ids=["aws", "lab"])
def test_ray_accepts_the_file_and_adds_no_command_of_its_own(config):
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepared := prepare_config(config))

    commands = [key for key in prepared if key.endswith("_commands")]
    assert len(commands) == 6
    assert {key: prepared[key] for key in commands} == {key: config[key] for key in commands}
    assert prepared["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in prepared["head_start_ray_commands"][1]


def test_aws_is_set_up_and_started_as_the_lab_is():
    own = {"cluster_name", "provider", "auth", "initialization_commands"}
    shared = {key: value for key, value in LAB.items() if key not in own}
    assert {"file_mounts", "worker_setup_commands", "head_start_ray_commands"} <= shared.keys()
    assert {key: AWS[key] for key in shared} == shared
    sources = [source for source in shared["file_mounts"].values() if source.startswith(".")]
    assert all((CHECKOUT / source).resolve(strict=True).parent == CHECKOUT for source in sources)


@pytest.mark.parametrize(
    ("limit", "alive", "gpu_nodes", "cpu_nodes"),
    [
        (8, [], 5, 3),
        (8, [Node(16, 1, 45), Node(16, 0, 45), Node(2, 0, 8)], 4, 2),
        (6, [], 5, 1),
        (3, [Node(16, 0, 45)], 2, 0),
        (0, [], 0, 0),
    ],
)
def test_the_workers_that_can_start_keep_to_both_limits(limit, alive, gpu_nodes, cpu_nodes):
    expected = gpu_nodes * [Node(16, 1, 64)] + cpu_nodes * [Node(16, 0, 64)]
    assert startable(AWS | {"max_workers": limit}, alive) == expected


@pytest.mark.parametrize(
    ("demands", "started"),
    [
        ([{"GPU": 1}], {"gpu-steady": 1}),
        (12 * [{"CPU": 1, "GPU": 0.25}], {"gpu-steady": 1, "gpu-spot": 2}),
        (20 * [{"CPU": 1}], {"cpu-steady": 1, "cpu-spot": 1}),
    ],
)
def test_rays_scheduler_starts_one_worker_on_demand_and_the_rest_on_spot(demands, started):
    from ray.autoscaler._private import resource_demand_scheduler as scheduler

    score = partial(scheduler._default_utilization_scorer, node_availability_summary=None)
    types = {name: {"max_workers": 0} | kind for name, kind in AWS["available_node_types"].items()}
    assert scheduler.get_nodes_for(types, {"head": 1}, "head", 8, demands, score) == (started, [])


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """An empty mocked account. Returns a maker of clients."""
    moto, boto3 = pytest.importorskip("moto"), pytest.importorskip("boto3")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    dummies = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
    others = {"AWS_DEFAULT_REGION": REGION, "AWS_EC2_METADATA_DISABLED": "true"}
    others["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"
    for name, value in (dummies | others | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # Ray caches what it has resolved
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it left the mock"))
    with moto.mock_aws():
        yield boto3.client


def deploy_stack(aws):
    ec2 = aws("ec2")
    image = ec2.register_image(Name="image", RootDeviceName="/dev/sda1")["ImageId"]
    aws("ssm").put_parameter(Name="/image", Value=image, Type="String")
    template = re.sub(r"/aws/service/\S+", "/image", (CHECKOUT / "deploy/aws.yaml").read_text())
    values = {"Bucket": "slides", "SshFrom": SSH_FROM}
    values["Vpc"] = ec2.describe_vpcs()["Vpcs"][0]["VpcId"]
    aws("cloudformation").create_stack(
        StackName="pcmil",
        TemplateBody=template,
        Parameters=[{"ParameterKey": k, "ParameterValue": v} for k, v in values.items()],
        Capabilities=["CAPABILITY_IAM"],
    )
    return image


def test_on_a_mocked_aws_every_node_type_starts_with_what_the_stack_made(aws, monkeypatch):
    from ray.autoscaler._private.providers import _get_node_provider
    from ray.autoscaler.sdk import bootstrap_config

    file, ec2 = str(CHECKOUT / "cluster.yaml"), aws("ec2")
    # Listing all of the mock's instance types takes it several seconds.
    wanted = [kind["node_config"]["InstanceType"] for kind in AWS["available_node_types"].values()]
    types = ec2.describe_instance_types(InstanceTypes=list(set(wanted)))["InstanceTypes"]
    monkeypatch.setattr(
        "ray.autoscaler._private.aws.node_provider.list_ec2_instances", lambda *_: types
    )
    with pytest.raises(PcmilError, match="No head of"):
        head_of(file)
    with pytest.raises(Exception, match=r"(?i)launch.?template"):
        bootstrap_config(AWS)  # without the stack, Ray's open firewall does not take its place
    image = deploy_stack(aws)

    config = bootstrap_config(AWS)
    provider = _get_node_provider(config["provider"], "pcmil", use_cache=False)
    for name, kind in config["available_node_types"].items():
        tags = {"ray-node-type": "head" if name == "head" else "worker", "kind": name}
        provider.create_node(kind["node_config"], tags | {"ray-node-status": "up-to-date"}, 1)

    machines = {
        next(tag["Value"] for tag in machine["Tags"] if tag["Key"] == "kind"): machine
        for reservation in ec2.describe_instances()["Reservations"]
        for machine in reservation["Instances"]
    }
    assert {name: each.get("InstanceLifecycle") for name, each in machines.items()} == {
        "head": None,
        "gpu-steady": None,
        "cpu-steady": None,
        "gpu-spot": "spot",
        "cpu-spot": "spot",
    }
    assert {each["ImageId"] for each in machines.values()} == {image}
    for name, each in machines.items():
        role = "HeadProfile" if name == "head" else "WorkerProfile"
        assert role in each["IamInstanceProfile"]["Arn"]
        stated = AWS["available_node_types"][name]["resources"]
        (real,) = (t for t in types if t["InstanceType"] == each["InstanceType"])
        assert stated.get("GPU", 0) == len(real.get("GpuInfo", {}).get("Gpus", []))
        assert stated["CPU"] == (0 if name == "head" else real["VCpuInfo"]["DefaultVCpus"])
    (group,) = {g["GroupId"] for each in machines.values() for g in each["SecurityGroups"]}
    rules = ec2.describe_security_groups(GroupIds=[group])["SecurityGroups"][0]["IpPermissions"]
    opened = [(rule["ToPort"], each["CidrIp"]) for rule in rules for each in rule["IpRanges"]]
    assert opened == [(22, SSH_FROM)]
    assert not [r for r in aws("iam").list_roles()["Roles"] if "ray-autoscaler" in r["RoleName"]]

    host, auth = head_of(file)
    assert host == machines["head"]["PublicIpAddress"]
    assert Path(auth["ssh_private_key"]).is_file()


def test_a_new_head_starts_from_mlflows_copy_and_never_from_nothing_in_its_place(aws):
    old, new = Path("old/mlflow.db"), Path("new/mlflow.db")
    s3 = aws("s3")
    s3.create_bucket(Bucket="slides", CreateBucketConfiguration={"LocationConstraint": REGION})
    copy = Copy(old, "s3://slides/kept")
    copy.restore()
    assert not old.exists()
    old.parent.mkdir()
    with closing(sqlite3.connect(old, isolation_level=None)) as database:
        database.execute("create table runs as select 'first'")
        copy.save()
        database.execute("insert into runs values ('second')")
        copy.save()

    Copy(new, "s3://slides/kept").restore()

    with closing(sqlite3.connect(new)) as database:
        assert database.execute("select * from runs").fetchall() == [("first",), ("second",)]
    denied = {"Effect": "Deny", "Principal": "*", "Action": "s3:GetObject", "Resource": "*"}
    s3.put_bucket_policy(Bucket="slides", Policy=json.dumps({"Statement": [denied]}))
    with pytest.raises(PcmilError, match=r"s3://slides/kept/mlflow\.db"):
        Copy(Path("third/mlflow.db"), "s3://slides/kept").restore()
