"""A real Slurm as sites have it: behind wrappers, slow to answer, with closed partitions and hidden nodes."""

import json
import re
import shutil
import signal

import pytest
from support import BRIEF, OWN_TRAINER, PLAIN, SMALL, Box, metrics, prepare, until
from support.services.slurm import VERSIONS, Slurm, only_on

ONE = PLAIN | {"NUM_GPUS": 1}


@pytest.fixture(scope="module", params=VERSIONS)
def cluster(request):
    with Slurm(version=request.param) as slurm:
        yield slurm


@pytest.fixture
def box(cluster, tmp_path, data):
    """Its jobs are held until they are released."""
    (tmp_path / "site.toml").write_text('extra_args = ["--hold"]')
    yield Box(tmp_path, DATA_DIR=data, BACKEND=None, NUM_GPUS=None, SITE="site.toml", **cluster.env)
    cluster.clear()


def release_all(cluster):
    cluster("scontrol", "release", ",".join(cluster.queue()))


@only_on("system")
@pytest.mark.slow
def test_a_job_runs_only_the_submission_that_made_it(box, cluster):
    box("train", "--", "--steps=5", RUN_NAME="e", **ONE)
    (old,) = cluster.queue()
    shutil.rmtree(box.runs / "e")
    box("train", "--", "--steps=30", RUN_NAME="e", **ONE)
    cluster("scontrol", "release", old)
    until(lambda: old not in cluster.queue())
    assert "has been submitted again" in box.log() and box.status("e")[0]["state"] == "pending"
    release_all(cluster)
    box.completes("e")
    assert (box.runs / "e/ran.jsonl").read_text() == '["--steps=30"]\n'


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@only_on("system")
@pytest.mark.slow
def test_a_signal_during_a_slow_sbatch_leaves_no_unknown_job(box, cluster, number):
    box.brake.touch()
    slow = f'touch {box.folder}/begun; while [ -e {box.brake} ]; do sleep 0.05; done; $REAL "$@"'
    process = box.start("train", RUN_NAME="run", PATH=cluster.wrapped(box.folder, "sbatch", slow), **ONE)
    until((box.folder / "begun").exists)
    if number == signal.SIGINT:
        assert box.status("run")[0]["reason"] == "it is being submitted"
    process.send_signal(number)
    box.brake.unlink()
    output = process.communicate()[0]
    if number == signal.SIGKILL:
        assert until(cluster.queue) == [box.status("run")[0]["job_id"]]
        box("cancel")
    else:
        assert process.returncode == 130 and "cancelled job" in output
    assert cluster.queue() == [] and box.status("run")[0]["state"] == "cancelled"


@pytest.mark.parametrize(
    "wrapper",
    [
        '$REAL "$@"; echo See the site pages for limits',
        'echo Hours left:; echo 5000; $REAL "$@"',
        '$REAL "$@" >/dev/null; exit 1',
    ],
    ids=["words after", "a number before", "failure after"],
)
@pytest.mark.slow
def test_a_jobs_id_is_found_whatever_a_wrapper_says(box, cluster, wrapper):
    result = box("train", PATH=cluster.wrapped(box.folder, "sbatch", wrapper), **ONE)
    assert cluster.queue() == [re.search(r"submitted job (\S+)", result.stdout)[1]]


@only_on("system")
def test_a_wrapper_that_queues_nothing_leaves_nothing(box, cluster):
    path = cluster.wrapped(box.folder, "sbatch", "echo Your allocation has ended")
    assert "Your allocation has ended" in box.refuses("train", PATH=path, **ONE)


def test_variables_are_kept_dropped_or_refused(box, cluster):
    result = box("train", SBATCH_CPUS_PER_GPU=3, SBATCH_NETWORK="Instances=2", SLURM_CLUSTERS="testbed", **ONE)
    job = cluster.job(cluster.queue()[0])
    assert "SBATCH_CPUS_PER_GPU: ignored" in result.stdout and (job["NumCPUs"], job["Network"]) == ("8", "Instances=2")
    assert "use CONTAINER_IMAGE" in box.refuses("train", SBATCH_CONTAINER="/bundle", **ONE)
    assert "several clusters" in box.refuses("train", SLURM_CLUSTERS="a,b", **ONE)
    assert "SLURM_CLUSTERS=other cannot be reached" in box.refuses("train", SLURM_CLUSTERS="other", **ONE)


def test_a_removed_log_folder_is_named(box, cluster):
    box("train", RUN_NAME="run", **ONE)
    box.logs.rmdir()
    assert box.status("run")[0]["next"] == f"mkdir -p {box.logs}"
    if not cluster.is_newer:  # from 23.02, Slurm makes the folder
        release_all(cluster)
        assert "could not open its log" in box.wait("run")[0]["reason"]
        assert "has been removed" in box.refuses("logs")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "settings", "advice"),
    [
        ("State=DRAIN", {}, "is closed"),
        ("ReqResv=YES", {}, "SBATCH_RESERVATION"),
        ("DisableRootJobs=YES", {}, "no jobs of root's"),
        ("MinNodes=2", {}, "use NUM_NODES=2"),
        ("MaxCPUsPerNode=4", {"NUM_CPUS": 5}, "use NUM_CPUS=4"),
        ("MaxMemPerNode=2048", {"MEMORY_GB": 3}, "use MEMORY_GB=2"),
    ],
)
def test_a_partition_that_shuts_the_job_out_is_refused(box, cluster, field, settings, advice):
    with cluster.partition("odd", field):
        assert advice in box.refuses("train", PARTITION="odd", **ONE | settings)


@pytest.mark.slow
@pytest.mark.parametrize("field", ["AllowAccounts=lab", "AllowGroups=nogroup", "AllocNodes=other", "RootOnly=YES"])
def test_a_partition_that_may_shut_the_job_out_is_avoided_and_only_warned_of(box, cluster, field):
    """`gpu` stops being the default, which would win by itself."""
    with cluster.partition("odd", field, "Default=YES"):
        assert " in gpu" in box("train", DRY_RUN=1, **ONE).stderr
        assert "may never start, as partition odd" in box("train", DRY_RUN=1, PARTITION="odd", **ONE).stderr
        cluster("scontrol", "update", "PartitionName=gpu", "Default=YES")


@pytest.mark.slow
def test_hidden_nodes_are_a_warning(box, cluster):
    """Root sees all, so the question is asked as nobody."""
    as_nobody = 'exec setpriv --reuid=nobody --regid=nogroup --clear-groups $REAL "$@"'
    box.env["PATH"] = cluster.wrapped(box.folder, "sinfo", as_nobody)
    with cluster.configured("PrivateData=nodes"):
        for settings in ({}, {"GPU_TYPE": "h100", "NUM_GPUS": 2}, {"NUM_GPUS": 0}):
            assert "hides its nodes" in box("train", TRAINER=PLAIN["TRAINER"], **settings).stdout
        assert sorted(request.rpartition("gpu")[2] for request in cluster.queue("%b")) == [":1", ":h100:2", "N/A"]


@pytest.mark.slow
@only_on("system")
def test_a_doubled_preparation_is_refused_and_the_job_that_waits_notices_replaced_data(box, cluster, text):
    box.env["DATA_DIR"] = box.folder / "data"
    source = {"DATA_SOURCE": text, "TOKENIZER": "bytes", "TRAIN_TOKENS": "40K", "VAL_TOKENS": "4K"}
    both = [box.start("prepare_data", **source) for _ in range(2)]
    outputs = sorted((process.communicate()[0] for process in both), key=len)
    assert "is already preparing" in outputs[0] and len(cluster.queue()) == 1
    (preparation,) = cluster.queue()
    box("train_tiny", "--", *BRIEF, RUN_NAME="waited", NUM_GPUS=1)
    cluster("scontrol", "release", preparation)
    box.completes("prepare_data")
    box("train_tiny", "--", *BRIEF, RUN_NAME="saw", NUM_GPUS=1, SWEEP="seed=1,2")
    assert len(set(json.loads((box.runs / "saw/run.json").read_text())["data_sha256"].values())) == 1

    (box.folder / "data").rename(box.folder / "original")
    prepare(text, box.folder / "data", "--train-tokens=30000", "--val-tokens=4000")
    release_all(cluster)
    for row in box.wait("waited") + box.wait("saw"):
        assert (row["state"], row["reason"]) == ("failed", "its data was replaced after it was submitted")
    assert "no longer holds the data" in box.refuses("resume", "saw")
    shutil.rmtree(box.folder / "data")
    box("resume", "saw", DATA_DIR=box.folder / "original", SITE="generic", WAIT=1)
    box("verify", "saw")


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["system"], indirect=True)  # the other's commands are not on a bare PATH
def test_jobs_train_and_fail_as_usual_where_sbatch_exports_nothing(box, cluster):
    box.env |= {"PATH": cluster.wrapped(box.folder, "sbatch", '$REAL --export=NONE "$@"'), "SITE": None}
    two_nodes = {"NUM_GPUS": 1, "NUM_NODES": 2, "WAIT": 1}
    box(
        "train_tiny",
        "--",
        *SMALL,
        "--device=cpu",
        "--wandb-project=",
        SLOWRUN_MAX_TRAIN_STEPS=7,
        RUN_NAME="run",
        **two_nodes,
    )
    assert metrics(box.runs / "run")["steps_completed"] == 7
    failed = box("train", "--", "--fail", TRAINER=OWN_TRAINER, ok=False, **two_nodes)
    assert "the last rank gives up" in failed.stderr and "requeueing" not in box.log()


def last_job(cluster):
    return cluster.job(max(cluster.queue(), key=int))


@pytest.mark.slow
def test_a_request_is_fitted_to_the_memory_of_a_cpu(box, cluster):
    def granted(**settings):
        box("train", **settings)
        return last_job(cluster)["NumCPUs"], last_job(cluster)["MinMemoryNode"]

    box.env |= {"PARTITION": "lean", "TRAINER": PLAIN["TRAINER"]}
    with cluster.partition("lean", "MaxMemPerCPU=1900"):
        assert granted() == ("64", "121548M")
        assert granted(NUM_GPUS=1, MEMORY_GB=32) == ("18", "32G")
        assert "use NUM_CPUS=18 or MEMORY_GB=7" in box.refuses("train", NUM_CPUS=4, MEMORY_GB=32)
        assert "at most 1900 MB (MaxMemPerCPU), and the job needs 200 GB" in box.refuses("train", MEMORY_GB=200)
        said = box("train", SITE="generic", WAIT=1, **ONE).stdout
        assert "8 CPUs, 14.8 GB" in said and "fitted to MaxMemPerCPU=1900" in said

        # sbatch refuses this one, and yet lists it as a failed job.
        (box.folder / "site.toml").write_text('extra_args = ["--mem=256G"]')
        assert "CPU count per node can not be satisfied" in box.refuses("train")


@pytest.mark.slow
def test_the_clusters_own_limits_on_memory_and_arrays(box, cluster):
    scheduling = re.search(r"SchedulerParameters=.*", cluster.env["SLURM_CONF"].read_text())[0]
    with cluster.configured("MaxMemPerCPU=1000", f"{scheduling},max_array_tasks=2"):
        sweep = ONE | {"SWEEP": "n=1,2,3,4,5"}
        assert "holds 2 tasks (max_array_tasks): use PACK=3" in box.refuses("train", **sweep)
        assert "8 CPUs, 7.8 GB" in box("train", PACK=3, **sweep).stdout
        assert cluster.queue("%C") == ["8", "8"]


@pytest.mark.slow
def test_a_job_in_special_exit_waits(box, cluster):
    box.brake.touch()
    box("train", "--", "--while", box.brake, RUN_NAME="run", SITE="generic", **ONE)
    until((box.runs / "run/ran.jsonl").exists)
    (job,) = cluster.queue()
    cluster("scontrol", "requeuehold", "State=SpecialExit", job)
    until(lambda: cluster.queue("%T") == ["SPECIAL_EXIT"])
    (row,) = box.status("run")
    assert (row["state"], row["next"]) == ("pending", f"scontrol release {job}")
    assert "is still pending" in box.refuses("resume", "run")


@pytest.mark.slow
def test_a_job_that_never_started_has_slurms_reason(box, cluster):
    cluster("sbatch", "--exclusive", "--nodelist=gpu1", "--wrap=sleep 600")
    until(lambda: cluster.queue("%T") == ["RUNNING"])
    box("train", RUN_NAME="late", SITE="generic", TIME=1, SBATCH_ARGS="-w gpu1 --deadline=now+62", **ONE)
    (row,) = box.wait("late")
    assert row["state"] == "failed" and "resume late" in row["next"]
    assert row["reason"] == "it never started, as it could no longer end by its --deadline (Slurm: DEADLINE DeadLine)"
    assert "(Slurm: DEADLINE DeadLine)" in box.refuses("logs", "late")
    box("train", RUN_NAME="held", **ONE)
    assert box.status("held")[0]["reason"] == "it is held (Slurm: JobHeldUser)"


@pytest.mark.slow
def test_sbatch_args_reach_slurm_as_text_and_are_kept_by_resume(box, cluster):
    text = "a b;$(touch ran) `touch ran` #\\"
    box("train", RUN_NAME="run", SBATCH_ARGS=f"--exclusive --nice=10 -w gpu2 --network '{text}'", **ONE)
    assert f" Network={text}" in cluster("scontrol", "-o", "show", "job", *cluster.queue())
    box("cancel", "run")
    box("resume", "run")
    job = last_job(cluster)
    assert (job["Nice"], job["OverSubscribe"], job["ReqNodeList"]) == ("10", "NO", "gpu2")
    box("cancel", "run")
    box("resume", "run", SBATCH_ARGS="")
    assert (last_job(cluster)["Nice"], last_job(cluster)["ReqNodeList"]) == ("0", "(null)")
    assert not list(box.folder.rglob("ran"))


@pytest.mark.slow
def test_sbatch_args_are_checked_before_anything_is_queued(box, cluster):
    assert "unrecognized option '--exclusiv3'" in box.refuses("train", SBATCH_ARGS="--exclusiv3", **ONE)
    assert "reservation is invalid" in box.refuses("train", SBATCH_ARGS="--reservation=none", **ONE)
    assert cluster.queue() == []


@pytest.mark.slow
@only_on("system")
def test_the_cluster_corrects_a_shipped_profile(box, cluster):
    dry = {"DRY_RUN": 1, "TRAINER": PLAIN["TRAINER"]}
    for total, nodes in ((8, 1), (16, 2)):
        script = box("train", SITE="alliance", NUM_GPUS=total, **dry).stdout
        assert f"--nodes={nodes}\n" in script and "--gpus-per-node=h100:8" in script
    script = box("train", SITE="perlmutter", GPU_TYPE="h100", **dry).stdout
    assert "--gpus-per-node=h100:8" in script and "--partition" not in script
