"""The present SDK against a stand-in for the hosted service. `make test-tinker-sdk` runs it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import grpohub as gh
from letters import Letters
from reviews import Parser

# The SDK announces with this warning what its next releases will break.
pytestmark = [pytest.mark.own_venv, pytest.mark.filterwarnings("error::FutureWarning")]

LAG = {"sampling.lag": 1}
KL = {"kl.weight": 0.1, "kl.refresh": 3}


def resume(out, steps):
    return gh.train(Letters, steps=steps, out=out, resume=True, quiet=True)


def without_times(metrics):
    return [{key: value for key, value in row.items() if "time/" not in key} for row in metrics]


def record_of(checkpoint):
    return json.loads((checkpoint / "tinker.json").read_text())


def named_paths(run):
    texts = (file.read_text() for file in Path(run).glob("checkpoints/*/tinker.json"))
    return {word for text in texts for word in text.split('"') if word.startswith("tinker://")}


@pytest.mark.parametrize("settings", [{}, LAG, KL], ids=["plain", "lag", "kl"])
def test_a_run_resumes_as_if_unbroken_after_every_lifetime_has_ended(settings, train, server):
    unbroken = train("unbroken", 5, settings)
    train("run", 2, settings)
    server.end_lifetimes()
    resumed = resume("run", 5)
    assert all(row["grad_norm"] > 0 for row in resumed.metrics)
    assert without_times(resumed.metrics) == without_times(unbroken.metrics)
    found, expected = (
        server.saved[record_of(result.checkpoint)["state"]].model for result in (resumed, unbroken)
    )
    assert found.steps == 5
    np.testing.assert_array_equal(found.logits, expected.logits)


def test_the_kl_reference_is_the_weights_of_its_last_refresh(train, server):
    result = train("run", 5, KL | {"checkpoint.every": 1, "checkpoint.keep": 5})
    third = record_of(result.path / "checkpoints/step-000003")["state"]
    reference = record_of(result.checkpoint)["reference"]
    np.testing.assert_array_equal(*(server.saved[path].model.logits for path in (third, reference)))
    assert [row["loss/kl"] > 1e-9 for row in result.metrics] == [False, True, True, False, True]


@pytest.mark.parametrize("settings", [LAG, {"sampling.overlap": True}], ids=["lag", "overlap"])
def test_older_versions_are_sampled_with_no_further_model(settings, train, server):
    metrics = train("run", 4, settings).metrics
    assert max(row["staleness/lag"] for row in metrics) == 1
    # Sampler and trainer disagree exactly where the sampler has older weights.
    assert all((row["staleness/kl"] > 1e-7) == (row["staleness/lag"] > 0) for row in metrics)
    assert len(server.models) == 2


def test_a_checkpoint_that_keeps_its_lagged_weights_as_states_resumes(train, server):
    unbroken = train("unbroken", 4, LAG)
    checkpoint = train("run", 2, LAG).checkpoint
    record = record_of(checkpoint)
    del record["run"]
    for version, path in record.pop("lagged_sampler_weights").items():
        record["lagged"][version] = path.replace("/sampler_weights/", "/weights/")
        server.saved[record["lagged"][version]] = server.saved.pop(path)
    (checkpoint / "tinker.json").write_text(json.dumps(record))
    state = json.loads((checkpoint / "state.json").read_text())
    (checkpoint / "state.json").write_text(json.dumps(state | {"checksums": None}))
    assert without_times(resume("run", 4).metrics) == without_times(unbroken.metrics)


def test_a_run_is_a_model_to_evaluate_a_start_and_a_teacher(train, server):
    result = train("run", 3, {"eval.every": 3})
    evaluation = gh.evaluate(
        Letters, model="run", settings={"eval.tasks": 2, "sampling.max_tokens": 4}
    )
    ids = [
        [e.completion_ids for e in v.episodes] for v in (evaluation, result.after, result.before)
    ]
    assert ids[0] == ids[1] != ids[2]

    frozen = {"optimizer.lr": 1e-12, "eval.every": 0, "sampling.max_tokens": 4}
    further = gh.train(Letters, model="run", steps=1, settings=frozen, quiet=True)
    start, end = (server.saved[record_of(r.checkpoint)["state"]].model for r in (result, further))
    np.testing.assert_allclose(end.logits, start.logits, atol=1e-9)
    assert (start.steps, end.steps) == (3, 1)

    assert abs(train("student", 1, {"teacher.model": "run"}).metrics[0]["teacher/kl"]) > 1e-3


def test_the_server_keeps_for_good_just_what_the_kept_checkpoints_name(train, server):
    train("run", 3, LAG | KL | {"checkpoint.every": 1, "checkpoint.keep": 2})
    resume("run", 6)
    server.end_lifetimes()
    # Each of two checkpoints has three paths of its own, and they have three lagged versions.
    assert len(server.saved) == 9
    assert set(server.saved) == named_paths("run")


def test_the_steps_that_a_run_goes_back_past_keep_their_tensors(train, server):
    train("run", 3, {"checkpoint.every": 1})
    gh.train(Letters, steps=9, out="run", resume=True, from_step=1, quiet=True)
    assert len(list(Path("run/checkpoints").iterdir())) < 9
    assert named_paths("run/branch-1")
    assert set(server.saved) == named_paths("run") | named_paths("run/branch-1")


def test_a_copy_of_a_run_deletes_none_of_the_originals_tensors(train, server):
    train("run", 1, {"checkpoint.every": 1, "checkpoint.keep": 1})
    shutil.copytree("run", "copy")
    resume("copy", 3)
    assert set(server.saved) == named_paths("run") | named_paths("copy")


def test_a_run_whose_folder_is_moved_away_deletes_nothing(train, server):
    def move(metrics):
        if metrics["step"] == 2:
            Path("run").rename("moved")

    train("run", 1, {"checkpoint.every": 1})
    with pytest.raises(gh.RunError):
        gh.train(Letters, steps=4, out="run", resume=True, callbacks=[move], quiet=True)
    assert named_paths("moved") and named_paths("moved") <= set(server.saved)


@pytest.mark.parametrize(
    ("route", "action"),
    [
        ("create_model", "create an adapter"),
        ("forward", "compute log-probs"),
        ("forward_backward", "compute the gradient"),
        ("optim_step", "take an optimizer step"),
        ("save_weights", "save the training state"),
        ("load_weights", "load tinker://"),
        ("save_weights_for_sampler", "sync the weights"),
        ("asample", "sample a reply"),
    ],
)
def test_the_timeout_ends_a_run_whichever_request_stalls(route, action, train, server):
    server.stalled_route = route
    with pytest.raises(gh.RunError, match=f"did not {action}.* within 3 seconds"):
        train("run", 1, KL | {"tinker.timeout": 3})


def test_structured_output_is_refused_with_the_setting_that_does_without(train):
    with pytest.raises(gh.UsageError, match=r"sampling\.structured_output=false"):
        train("run", 1, env=Parser)
