"""What all targets share."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from gfcr_jax.cli import main
from gfcr_jax.cluster import _tpu_vm

SCRIPTS = sorted((Path(__file__).resolve().parents[2] / "launch").glob("*.sh"))
TARGETS = ("local", "slurm", "gke", "tpu-vm")
GKE = ["--image=image", "--workdir=gs://bucket/run"]


@pytest.fixture
def launch(site, monkeypatch):
    """Launches the site's config in this process, which has JAX imported already."""
    monkeypatch.chdir(site.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    return lambda target, *flags: main(["launch", target, site.config.name, *flags])


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_shipped_scripts_pass_shellcheck(script, shellcheck):
    shellcheck(script.read_text())


@pytest.mark.parametrize(
    ("target", "expected"),
    [("local", "gfcr_jax"), ("slurm", "gfcr"), ("tpu-vm", "<ZONE>"), ("gke", "<IMAGE>")],
)
def test_a_dry_run_needs_no_flags_and_no_jax(site, shellcheck, target, expected):
    code = "import sys; from gfcr_jax.cli import main; sys.modules['jax'] = None; sys.exit(main())"
    command = [sys.executable, "-c", code, "launch", target, "quickstart", "--dry-run"]
    printed = subprocess.check_output(command, cwd=site.folder, env=site.env, text=True)
    assert expected in printed
    assert "quickstart" in printed
    if target != "gke":
        shellcheck(printed if printed.startswith("#!") else f"#!/bin/bash\n{printed}")
    assert list(site.folder.iterdir()) == [site.config]
    assert not list(site.root.glob("*.jsonl"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(([target, "--config.stpes=3"], "--config.steps?") for target in TARGETS),
        (["slurm", "--config.batch.groups=0"], "at least 1"),
        (["slurm", "--nodez=2"], "Unknown argument --nodez"),
        (["slurm", "--name=My Job"], "lower-case"),
        (["slurm", "--env=A-B=c"], "NAME=VALUE"),
        (["slurm", "--max-restarts=-1"], "at least 0"),
        (["slurm", "--partition=a\ntouch pwned"], "line break"),
        (["slurm", "--time=4h"], "04:00:00"),
        (["slurm", "--tasks-per-node=3"], "must divide"),
        (["slurm", "--sbatch=--gpus-per-task=1"], "--gpus-per-node"),
        (["slurm", "--env=WANT=4"], "config.devices is 4, but the hardware asked for has 8"),
        (["slurm", "--time=10", "--save-seconds=301"], "at most 300"),
        *(([target, "--workdir=s3://bucket/run"], "gs://BUCKET/FOLDER") for target in TARGETS),
        (["local", "--workdir=gs:/bucket", "--skip-check"], "gs://BUCKET/FOLDER"),
        *(([target, "--config.data.train=None"], "Set config.data.train") for target in TARGETS),
        *(([target, "--config.data.train=larg"], "Did you mean 'large'") for target in TARGETS),
        (["gke", "--config.data.train={folder}/data.jsonl"], "no such file"),
        (["local", "--config.data.train=/mnt/shared/train.jsonl"], "no such file"),
        (["slurm", "--config.data.train={folder}/../bin/sbatc"], "Did you mean"),
        (["slurm", "--config.data.train=s3://bucket/train.jsonl"], "no such file"),
        (["slurm", "--config.model=./nowhere"], "config.model is"),
        (["slurm", "--config.data.eval=['test.jsonl']"], "config.data.eval is 'test.jsonl'"),
        (["slurm", "--config.data.eval={{'a': 'test.csv'}}"], "config.data.eval is 'test.csv'"),
        (["slurm", "--config.data.train=large", "--config.data.prompt_column=task"], "task"),
        (["slurm", "--config.pipeline=aprl"], "Did you mean 'april'"),
        (["tpu-vm", "--existing=mine", "--config.pipeline=aprl"], "Did you mean 'april'"),
        (["slurm", "--config.reward=maths"], "is not a reward"),
        (["slurm", "--config.optimizer.algorithm=adamm"], "Did you mean 'adam"),
        *(
            ([*hosts, "--config.sampling.scheduler=driver"], "runs in one process")
            for hosts in (["local"], ["slurm"], ["tpu-vm", "--tpu=v5e:4x4"], ["gke", "--gpu=l4", "--nodes=2"])
        ),
        (["gke", "--config.mesh.tensor=8"], "does not divide the 4 device"),
        (["gke", "--config.mesh.tensor=8", "--config.model=/mnt/model"], "does not divide the 4 device"),
        (["gke", "--tpu=v5e:8x8", "--config.mesh.tensor=64"], "KV heads cannot be cut"),
        (["gke", "--config.sampling.slots=6"], "multiple of 4"),
        (["gke", "--config.learner.attention=cudnn"], "needs cuda"),
        (["tpu-vm"], "--zone"),
        (["tpu-vm", "--zone=z"], "--workdir"),
        (["tpu-vm", "--zone=z", "--workdir=runs/a"], "would vanish"),
        (["tpu-vm", "--existing=mine", "--spot"], "creates nothing"),
        (["tpu-vm", "--tpu=v5litepod-16"], "v5e:4x4"),
        (["gke", "--workdir=gs://bucket/run"], "--image"),
        (["gke", "--image=image", "--workdir=/tmp/run"], "would vanish"),
        (["gke", *GKE, "--nodes=2"], "go with --gpu"),
        (["gke", *GKE, "--volume=disk"], "CLAIM:/PATH"),
        (["gke", *GKE, "--include=missing"], "no such file"),
        (["gke", *GKE, "--config.data.train=../bin"], "not inside this folder"),
        (["gke", *GKE, "--config.data.train={folder}/large"], "relative path"),
        (["gke", *GKE, "--config.data.train=large"], "--volume or in the image"),
    ],
)
def test_a_mistake_is_named_before_anything_is_created(site, launch, capsys, arguments, message):
    wants = "with config.unlocked(): config.devices = 4 if 'WANT' in __import__('os').environ else None"
    site.config.write_text(site.config.read_text().replace("return config", f"{wants}\n    return config"))
    (site.folder / "large").write_text(f'{{"prompt": "{"a" * 2**20}"}}')
    assert launch(*(argument.format(folder=site.folder) for argument in arguments)) == 2
    assert message in capsys.readouterr().err
    assert not list(site.root.glob("*.jsonl"))


@pytest.mark.parametrize("target", ["slurm", "gke", "tpu-vm"])
@pytest.mark.parametrize(
    "source", ["gs://bucket/train.jsonl", "/mnt/shared/train.jsonl", "owner/name:main@test"]
)
def test_data_that_only_the_workers_can_see_is_launched(launch, capsys, target, source):
    assert launch(target, f"--config.data.train={source}", "--dry-run") == 0
    assert ("The workers must have it" in capsys.readouterr().err) == source.endswith(".jsonl")


def test_a_model_that_cannot_be_fetched_from_here_is_launched(launch, capsys, monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    assert launch("gke", "--config.model=owner/private", "--dry-run") == 0
    assert "The model is not checked" in capsys.readouterr().err


def test_the_driver_is_launched_on_one_host(launch):
    flags = ["--config.sampling.scheduler=driver", "--config.driver.devices=1"]
    assert launch("tpu-vm", "--tpu=v5e:2x4", *flags, "--dry-run") == 0


def test_a_data_folder_named_with_its_split_travels(site, launch, capsys):
    (site.folder / "sums").mkdir()
    (site.folder / "sums/test.jsonl").write_text("{}")
    assert launch("gke", "--config.data.train=sums@test", "--dry-run") == 0
    assert "path: sums/test.jsonl" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("accelerator", "extra", "jax"),
    [("cuda13", "cuda13", "0.12.1"), ("cuda12", "cuda12", "0.12.1"), ("tpu", "tpu", "0.10.2")],
)
def test_the_image_gets_its_jax_and_can_use_buckets_the_hub_and_the_sinks(accelerator, extra, jax):
    folder = SCRIPTS[0].parent
    text = (folder / "Dockerfile").read_text()
    step = re.search(r"^RUN (case .*?)\n\n", text, re.MULTILINE | re.DOTALL)[1]
    script = f'python3() {{ :; }}; pip() {{ echo "$@"; }}; ACCELERATOR={accelerator}; {step}'
    words = subprocess.check_output(["sh", "-c", script], text=True).split()
    assert {f"jax[{extra}]", "gcsfs", "datasets", "tensorboardX", "wandb"} <= set(words)
    copied = {Path(path).name: path for path in re.search("COPY (req.*) ", text)[1].split()}
    pins = folder.parent / copied[Path(words[words.index("-c") + 1]).name]
    assert f"jax=={jax}" in pins.read_text().split()


@pytest.mark.parametrize(
    ("setting", "user"),
    [
        ("config.reward = 'code'", "rewards.code"),
        ("config.reward = 'code'; config.model = '/mnt/model'", "rewards.code"),
        ("config.environment = gfcr.environments.code_repair()", "rewards.code"),
        ("config.environment = gfcr.environments.tools([gfcr.environments.python_tool()])", "python_tool"),
    ],
)
def test_on_gke_a_job_that_runs_programs_must_ask_for_the_sandbox(site, launch, capsys, setting, user):
    site.config.write_text(site.config.read_text().replace("return config", f"{setting}\n    return config"))
    assert launch("gke", *GKE) == 2
    assert re.search(rf"programs \({user}\).*Add --sandbox", capsys.readouterr().err)
    assert not site.calls("kubectl")
    assert launch("gke", *GKE, "--sandbox", "--dry-run") == 0
    *_, job_set = yaml.safe_load_all(capsys.readouterr().out)
    pod = job_set["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    lifted = {"appArmorProfile": {"type": "Unconfined"}, "seccompProfile": {"type": "Unconfined"}}
    assert pod["containers"][0]["securityContext"] == lifted


def test_on_gke_programs_that_may_run_unisolated_get_a_warning_and_no_privileges(site, launch, capsys):
    setting = "config.reward = gfcr.rewards.code(allow_unisolated=True)"
    site.config.write_text(site.config.read_text().replace("return config", f"{setting}\n    return config"))
    assert launch("gke", *GKE, "--dry-run") == 0
    printed = capsys.readouterr()
    assert "use the job's credentials" in printed.err
    assert "securityContext" not in printed.out


def test_other_jobs_keep_gkes_confinement(launch, capsys):
    assert launch("gke", *GKE, "--dry-run") == 0
    assert "securityContext" not in capsys.readouterr().out


def test_tpu_hosts_get_the_same_packages_from_a_pip_install_as_from_a_checkout(launch, capsys, monkeypatch):
    def packages():
        assert launch("tpu-vm", "--skip-check", "--dry-run") == 0
        listed = re.search(r"printf \S+ (.*) >.*requirements\.txt", capsys.readouterr().out)[1]
        return {re.match(r"[\w-]+", word)[0] for word in shlex.split(listed)}

    from_checkout = packages()
    project = tomllib.loads((SCRIPTS[0].parents[1] / "pyproject.toml").read_text())["project"]
    monkeypatch.setattr("importlib.metadata.requires", lambda name: project["dependencies"])
    monkeypatch.setattr(_tpu_vm, "TEMPLATES", _tpu_vm.PACKAGE / "launch")  # as in a wheel
    assert packages() == from_checkout >= {"tiktoken", "shortuuid", "tensorboardX", "wandb"}


def test_a_missing_program_is_named(site):
    result = site.launch("slurm", site.config.name, "--skip-check", PATH=str(site.folder), status=2)
    assert "`sbatch` is not on the PATH" in result.stderr
