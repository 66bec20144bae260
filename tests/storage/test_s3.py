import errno
import logging
import threading
import time
import uuid

import boto3
import pytest
import torch
from moto.server import DomainDispatcherApplication, ThreadedMotoServer, create_backend_app
from support.tiny import save_model, shard_bytes, write_job
from typer.testing import CliRunner
from werkzeug import Request, Response
from werkzeug.serving import make_server

import rankfold
from rankfold.cli import app
from rankfold.storage import folder as folders
from rankfold.storage import lease
from rankfold.storage.locations import open_folder
from rankfold.storage.output import Output
from rankfold.storage.store import Artifact, Store


class Server:
    """moto, behind a function that may answer in its place."""

    def __init__(self):
        self.moto, self.answer = DomainDispatcherApplication(create_backend_app), lambda request: None

    def __call__(self, environ, start_response):
        return (self.answer(Request(environ)) or self.moto)(environ, start_response)


SERVER = Server()


def failure(request, status, code):
    request.get_data()
    return Response(f"<Error><Code>{code}</Code></Error>", status, content_type="application/xml")


@pytest.fixture(scope="module")
def endpoint():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, SERVER, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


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
    model = save_model(tmp_path / "model", num_hidden_layers=1)
    fields = job(model=model, evaluation={"samples": 2}, targets="mlp")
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
    assert not objects(bucket, "out/.")

    name, whole = max(shards().items())
    for changed in (whole[:-1] + b"?", whole[:100]):
        bucket.put_object(Key=f"out/{name}", Body=changed)
        with pytest.raises(rankfold.InputError, match=f"{name} was edited or damaged"):
            rankfold.run(fields)
        assert shards()[name] == changed
    bucket.put_object(Key=f"out/{name}", Body=whole)
    assert name in Output(fields["output"]).check()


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


def test_a_second_writer_of_an_output_is_refused(job, bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3)
    output = f"s3://{bucket.name}/out"
    with (
        Output(f"{output}/keep-0.6").exclusive("the first"),
        pytest.raises(rankfold.InputError, match=r"keep-0\.6 is in use by the first"),
    ):
        rankfold.run(job(output=output, keep=[0.8, 0.6], store=tmp_path / "store"))
    assert not objects(bucket, "")


def test_a_killed_run_is_waited_for_once_and_a_lease_cut_in_half_expires(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.3)
    waits, whole = [], b'{"holder": "%s", "renewal": 9}' % bucket.name.encode()
    monkeypatch.setattr(lease.log, "info", lambda *args: waits.append(args[-1]))
    for name, text in {"a": whole, "b": whole, "c": whole[:9]}.items():
        bucket.put_object(Key=f"{name}/.rankfold.lease/00000000", Body=text)
        with Output(f"s3://{bucket.name}/{name}").exclusive():
            pass
    assert waits == [bucket.name, "another run"]
    assert not objects(bucket, "")


def test_a_holder_that_was_taken_for_dead_stops(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.3)
    with pytest.raises(KeyboardInterrupt), Store(f"s3://{bucket.name}/store").exclusive():
        bucket.put_object(Key="store/lease/00000001", Body=b'{"holder": "the next", "renewal": 0}')
        for _ in range(500):
            time.sleep(0.02)
    assert list(objects(bucket, "store/lease/")) == ["00000001"]


@pytest.mark.parametrize("code", ["RequestTimeout", "IncompleteBody"])
def test_a_broken_upload_is_retried_with_a_bound(bucket, monkeypatch, code):
    monkeypatch.setattr(folders, "RETRY_SECONDS", (0, 0))
    store, left = Store(f"s3://{bucket.name}/store"), [2]

    def answer(request):
        left[0] -= request.method == "PUT"
        return failure(request, 400, code) if request.method == "PUT" and left[0] >= 0 else None

    monkeypatch.setattr(SERVER, "answer", answer)
    store.write("kind/key", Artifact({"values": torch.ones(2)}))
    assert store.read("kind/key").tensors["values"].tolist() == [1, 1]
    left[0] = 3
    with pytest.raises(OSError, match=f"S3 answered {code}.*s3://{bucket.name}/store"):
        store.write("kind/other", Artifact())


def test_a_412_that_names_no_condition_means_that_another_run_was_first(bucket, monkeypatch):
    def answer(request):
        return failure(request, 412, "PreconditionFailed") if request.if_none_match else None

    monkeypatch.setattr(SERVER, "answer", answer)
    with pytest.raises(rankfold.InputError, match="is in use"), Store(f"s3://{bucket.name}/s").exclusive():
        pass


def test_clean_frees_a_full_bucket(bucket, monkeypatch):
    store = Store(f"s3://{bucket.name}/store")
    store.create()
    monkeypatch.setattr(SERVER, "answer", lambda r: failure(r, 507, "Full") if r.method == "PUT" else None)
    with pytest.raises(OSError, match=store.folder.location) as raised:
        store.write("kind/key", Artifact())
    assert raised.value.errno == errno.ENOSPC
    assert store.clean() and not objects(bucket, "")


def test_empty_folders_that_a_server_still_lists_are_nothing(bucket, monkeypatch):
    def as_seaweedfs(request):
        if request.args.get("prefix") == "old/" and request.args.get("delimiter"):
            names = (
                f"<CommonPrefixes><Prefix>old/{n}/</Prefix></CommonPrefixes>" for n in ("artifacts", "lease")
            )
            return Response(f"<ListBucketResult>{''.join(names)}</ListBucketResult>")
        return None

    monkeypatch.setattr(SERVER, "answer", as_seaweedfs)
    location = f"s3://{bucket.name}/old"
    bucket.put_object(Key="old/lease/", Body=b"")
    assert not Store(location).check() and not Output(location).check()
    bucket.put_object(Key="old/artifacts/notes.txt", Body=b"Mine.")
    assert open_folder(location).names() == ["artifacts"]


def test_a_local_copy_has_the_checkpoints_subfolders_and_no_other_output(bucket):
    for name in ("config.json", "text_tokenizer/", "text_tokenizer/vocab.json", "keep-0.6/config.json"):
        bucket.put_object(Key=f"out/{name}", Body=b"")
    with open_folder(f"s3://{bucket.name}/out").on_disk(None) as path:
        assert sorted(file.name for file in path.rglob("*")) == [
            "config.json",
            "text_tokenizer",
            "vocab.json",
        ]
