import logging
import uuid

import boto3
import pytest
from moto.server import ThreadedMotoServer
from support.tiny import shard_bytes, write_job
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.storage import folder as folders
from rankfold.storage import lease
from rankfold.storage.store import Store


@pytest.fixture(scope="module")
def endpoint():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-to-be-seen")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return boto3.Session().resource("s3").create_bucket(Bucket=uuid.uuid4().hex)


def objects(bucket, prefix):
    return {
        item.key.removeprefix(prefix): item.get()["Body"].read()
        for item in bucket.objects.filter(Prefix=prefix)
    }


def test_a_job_on_s3_equals_one_on_disk_mends_damage_and_cleans_up(job, bucket, tmp_path):
    fields = job(evaluation={"samples": 2}, targets="mlp")
    (on_disk,) = rankfold.run(fields)
    fields["output"] = f"s3://{bucket.name}/out"

    def shards():
        return {name: data for name, data in objects(bucket, "out/").items() if name.endswith(".safetensors")}

    (report,) = rankfold.run(fields)
    assert report.perplexity == on_disk.perplexity
    assert shards() == shard_bytes(tmp_path / "out")
    assert {"README.md", "report.html"} <= objects(bucket, "out/").keys()
    assert not any(b"not-to-be-seen" in data for data in objects(bucket, "out/").values())

    next(
        item for item in bucket.objects.filter(Prefix="out.store/artifacts/fitted") if "/c/" in item.key
    ).delete()
    bucket.Object("out/config.json").delete()
    rankfold.run(fields)
    assert "config.json" in objects(bucket, "out/")
    assert shards() == shard_bytes(tmp_path / "out")

    assert CliRunner().invoke(app, ["clean", write_job(tmp_path / "job.yaml", fields)]).exit_code == 0
    assert not objects(bucket, "out.store/")
    assert shards()


def test_a_prefix_with_other_objects_is_refused(job, bucket):
    bucket.put_object(Key="out/notes.txt", Body=b"mine")
    with pytest.raises(rankfold.InputError, match=r"notes\.txt"):
        rankfold.run(job(output=f"s3://{bucket.name}/out"))


def test_a_live_lease_is_refused_and_a_dead_one_is_taken_over(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3)
    first, second = (Store(f"s3://{bucket.name}/store") for _ in range(2))
    with first.exclusive(), pytest.raises(rankfold.InputError) as refusal, second.exclusive():
        pass
    assert first.holder() in str(refusal.value)

    bucket.put_object(Key="store/lease/00000001", Body=b'{"holder": "a killed run", "renewal": 9}')
    with second.exclusive():
        assert second.folder.names("lease")[-1] == "00000002"


def test_a_server_that_has_gone_is_retried_and_then_named(job, bucket, monkeypatch):
    gone = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    gone.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*gone.get_host_and_port()))
    gone.stop()
    monkeypatch.setattr(folders, "RETRY_SECONDS", (0, 0))
    warnings = []
    monkeypatch.setattr(folders.log, "warning", lambda *args: warnings.append(args))
    with pytest.raises(rankfold.InputError, match="store: cannot use s3://"):
        rankfold.run(job(store=f"s3://{bucket.name}/store"))
    assert len(warnings) == 2
