"""The real scripts, with folders for hosts."""

import pytest

CHECKED = ["--zone=us-west4-a", "--workdir=gs://bucket/run"]
REAL = [*CHECKED, "--skip-check"]


def gcloud(site, verb):
    return [call["args"] for call in site.calls("gcloud") if call["args"][3] == verb]


def slices(site):
    return [path.name for path in site.root.glob("slices/*")]


@pytest.mark.slow
def test_every_host_gets_the_code_files_and_values_and_then_the_slice_is_deleted(site, awkward, shellcheck):
    (site.folder / "my data").mkdir()
    (site.folder / "my data/it's.jsonl").write_text('{"prompt": "1+1="}')
    (site.folder / "$notes").write_text("")
    flags = [f"--config.data.system_prompt={awkward}", "--config.data.train=my data/it's.jsonl"]
    command = ["tpu-vm", site.config.name, *CHECKED, *flags, f"--env=NOTE={awkward}", "--include=$notes"]
    command += ["--tpu=v5e:4x4", "--project=p", "--gcloud=--description=a b", "--pip=sympy>=1"]
    shellcheck(site.launch(*command, "--dry-run").stdout)
    assert not site.calls("gcloud")
    result = site.launch(*command, HOSTS="2")

    [create], [delete] = gcloud(site, "create"), gcloud(site, "delete")
    assert set(create) >= {
        "--accelerator-type=v5litepod-16",
        "--version=v2-alpha-tpuv5-lite",
        "--description=a b",
    }
    assert create[4] == delete[4]
    assert all({"--zone=us-west4-a", "--project=p"} <= set(call["args"]) for call in site.calls("gcloud"))
    assert sorted(call["host"] for call in site.calls("gfcr")) == [0, 1]
    for call in site.calls("gfcr"):
        assert call["args"] == ["train", "./my config.py", "--workdir", "gs://bucket/run", *flags]
        assert call["files"] == ["$notes", "my config.py", "my data/it's.jsonl"]
        assert (
            call["env"].items() >= {"NOTE": awkward, "GFCR_DISCOVERY": "gcetpu", "GFCR_DEVICES": "16"}.items()
        )
    assert result.stderr.count("training on host 1") == 1
    requirements = site.calls("uv")[0]["requirements"]
    assert {"sympy>=1", "datasets>=4", "gcsfs"} <= set(requirements)
    assert any(line.startswith("jax[tpu]==") for line in requirements)
    assert not any("gfcr" in line or "jetstream" in line for line in requirements)
    assert site.calls("uv")[-1]["args"][-2:] == ["--no-deps", "google-jetstream==0.2.2"]


@pytest.mark.full
@pytest.mark.parametrize("queued", [[], ["--queued"]])
def test_a_preempted_spot_slice_is_created_again(site, queued):
    site.launch("tpu-vm", site.config.name, *REAL, "--spot", *queued, TRAINER="preempt 0")
    created = gcloud(site, "create")
    assert [call[2] for call in created] == ["queued-resources" if queued else "tpu-vm"] * 2
    assert all("--spot" in call for call in created)
    assert [call[4] for call in gcloud(site, "delete")] == [call[4] for call in created]
    assert not slices(site)


@pytest.mark.full
@pytest.mark.parametrize("status", [42, 134])
def test_a_save_or_a_lost_peer_restarts_on_the_same_slice_a_bounded_number_of_times(site, status):
    site.launch("tpu-vm", site.config.name, *REAL, "--max-restarts=1", TRAINER=str(status), status=status)
    assert (len(site.calls("gfcr")), len(gcloud(site, "create")), slices(site)) == (2, 1, [])


@pytest.mark.full
def test_a_failure_that_costs_another_host_its_peer_is_not_restarted(site):
    site.launch("tpu-vm", site.config.name, *REAL, HOSTS="2", TRAINER="abandoned,2", status=2)
    assert len(site.calls("gfcr")) == 2


def test_a_failure_stops_the_other_hosts_and_an_existing_tpu_is_kept(site):
    for host in "01":
        (site.root / "slices/mine" / host).mkdir(parents=True)
    site.launch("tpu-vm", site.config.name, *REAL, "--existing=mine", TRAINER="wait,3", status=3)
    assert len(site.calls("saved")) == 1
    assert not gcloud(site, "create") + gcloud(site, "delete")


def test_a_failed_create_deletes_nobody_elses_slice(site):
    (site.root / "slices/run").mkdir(parents=True)
    site.launch("tpu-vm", site.config.name, *REAL, "--name=run", NO_CAPACITY="1", status=1)
    assert slices(site) == ["run"]


def test_a_failed_request_is_withdrawn(site):
    result = site.launch("tpu-vm", site.config.name, *REAL, "--queued", QUEUE="FAILED", status=1)
    assert "is FAILED" in result.stderr
    assert not slices(site)


def test_stopping_the_launcher_lets_the_run_save_and_deletes_the_slice(site):
    launcher = site.start("tpu-vm", site.config.name, *REAL, "--save-seconds=77", TRAINER="wait")
    site.wait_for(lambda: site.calls("gfcr"))
    launcher.terminate()
    assert launcher.wait(30) == 130
    assert (len(site.calls("saved")), slices(site)) == (1, [])
    assert gcloud(site, "ssh")[-1][-1].endswith(" stop 0 77")
