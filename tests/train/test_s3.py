"""Token files on a real S3 server."""

import subprocess
import time

import pytest
import torch
from support import SMALL, TWO_GROUPS, environ, history, losses, prepare, refusal, train, train_command, until
from support.services.s3 import S3

import train_gpt as gpt
from harness.batches import Loader
from harness.data import Data
from harness.errors import MissingData
from harness.flags import parse_config
from harness.s3 import s3_client
from harness.surveys import has_all_tokens


@pytest.fixture(scope="module")
def server():
    with S3() as s3:
        yield s3


@pytest.fixture
def s3(server, tmp_path, monkeypatch):
    for name, value in (server.env | {"SLOWRUN_S3_CACHE_DIR": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    s3_client.cache_clear()
    server.relay.down = False
    return server


def loader(spec, *flags):
    cfg = parse_config([*SMALL, f"--input-bin={spec}", *flags], gpt.Config)[0]
    return Loader(cfg, Data(cfg))


@pytest.mark.parametrize("kind", ["llmc", "megatron"])
@pytest.mark.slow
def test_what_is_written_there_gives_the_same_batches(s3, text, data, tmp_path, kind):
    flags = [
        "--train-tokens=40000",
        "--val-tokens=4000",
        f"--format={kind}",
        "--shard-tokens=9000",
        f"--work-dir={tmp_path}/work",
    ]
    address = prepare(text, f"s3://tokens/{kind}", *flags)
    assert torch.equal(loader(address).rows(range(0, 2400, 5)), loader(data).rows(range(0, 2400, 5)))
    assert loader(address).data.manifest["splits"]["val"]["tokens"] == 4000
    assert loader(f"{address}/fineweb_train" + "_*.bin" * (kind == "llmc")).data.train.edges[-1] == 40000


@pytest.mark.slow
def test_tokens_are_known_again_there_but_not_by_their_length(s3, text, data, tmp_path):
    flags = ["--train-tokens=40000", "--val-tokens=4000", f"--work-dir={tmp_path}/work"]
    same = prepare(text, "s3://tokens/same", *flags)
    (tmp_path / "other.jsonl").write_text(text.read_text().replace("o", "O"))
    other = prepare(tmp_path / "other.jsonl", "s3://tokens/other", *flags)
    train(data, tmp_path / "trunk", "--max-train-steps=4", "--keep-checkpoints-at=2")

    fork = [f"--fork-from={tmp_path}/trunk", "--fork-step=2", "--max-train-steps=3"]
    refused = refusal(train(other, tmp_path / "fork", *fork, ok=False))
    assert "data differs (in its tokens, not their number)" in refused
    train(same, tmp_path / "fork", *fork)

    on_s3 = loader(same).data.facts["surveys"]
    assert has_all_tokens(loader(data).data, on_s3) and not has_all_tokens(loader(other).data, on_s3)


@pytest.fixture(scope="module")
def large(server, tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "train.bin"
    path.write_bytes(
        torch.randint(257, (30_000_000,), generator=torch.Generator().manual_seed(0), dtype=torch.int16)
        .numpy()
        .tobytes()
    )
    server.client.upload_file(str(path), "tokens", "large/train.bin")
    return path


@pytest.mark.slow
def test_best_fit_packing_gives_the_same_rows_in_a_few_large_requests(s3, large, tmp_path):
    flags = ["--packing=best_fit", "--seq-len=512"]
    remote = loader("s3://tokens/large", *flags)
    cached = len(list((tmp_path / "cache").iterdir()))
    assert torch.equal(remote.rows(range(0, 4000, 8)), loader(large, *flags).rows(range(0, 4000, 8)))
    assert len(list((tmp_path / "cache").iterdir())) - cached < 10  # only small reads go through the cache


def test_reading_is_lazy_and_the_cache_is_bounded(s3, large, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOWRUN_S3_CACHE_MB", "2")
    before, remote = s3.relay.bytes_served, loader("s3://tokens/large")
    assert torch.equal(remote.rows(range(200)), loader(large).rows(range(200)))
    assert s3.relay.bytes_served - before < large.stat().st_size / 4
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()) <= 2 * 2**20


@pytest.mark.slow
def test_a_run_survives_the_server_going_away(s3, large, tmp_path):
    flags = ["--max-train-steps=60", "--eval-tokens=1000"]
    train(large, tmp_path / "local", *flags)
    with subprocess.Popen(
        train_command("s3://tokens/large", tmp_path / "run", *flags),
        env=environ(SLOWRUN_S3_CACHE_MB=2, **TWO_GROUPS),
        stdout=subprocess.DEVNULL,
    ) as process:
        until(lambda: history(tmp_path / "run"))
        s3.relay.down = True
        time.sleep(10)
        assert len(history(tmp_path / "run")) < 60
        s3.relay.down = False
    assert process.returncode == 0 and losses(tmp_path / "run") == losses(tmp_path / "local")


def test_wrong_credentials_are_refused_without_being_shown(s3, tmp_path):
    message = refusal(train("s3://tokens/large", tmp_path, ok=False, AWS_SECRET_ACCESS_KEY="mistyped-secret"))
    assert "credentials" in message and "mistyped-secret" not in message


@pytest.mark.parametrize(
    ("name", "value"), [("AWS_PROFILE", "typo"), ("AWS_ENDPOINT_URL", "127.0.0.1:1"), ("SLOWRUN_S3_CACHE_MB", "4G")]
)
def test_a_wrong_setting_is_named(s3, large, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(OSError, match=name):
        loader("s3://tokens/large")


def test_an_upload_that_was_cut_short_is_finished_from_another_node(s3, text, tmp_path):
    flags = ["--train-tokens=40000", "--val-tokens=4000", "--shard-tokens=9000"]
    address = prepare(text, "s3://tokens/cut", *flags, f"--work-dir={tmp_path}/first")
    manifest = s3.client.get_object(Bucket="tokens", Key="cut/manifest.json")["Body"].read()
    s3.client.put_object(Bucket="tokens", Key="cut/.prepare", Body=manifest)  # the mark is the manifest's first keys
    for name in ("manifest.json", "fineweb_train_000003.bin"):
        s3.client.delete_object(Bucket="tokens", Key=f"cut/{name}")
    with pytest.raises(MissingData, match="unfinished"):
        loader(address)
    assert loader(prepare(text, address, *flags, f"--work-dir={tmp_path}/second")).data.train.length == 40000
