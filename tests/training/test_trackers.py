import json
from pathlib import Path

import pytest

import grpohub as gh
import letters
from grpohub.app import tracking
from letters import Letters


class Markup(Letters):
    def tasks(self, split):
        return [gh.Task(f"{split}{n}", "<script>![a](b)\n\n# c") for n in range(4)]


def test_tensorboard_gets_curves_and_completions_and_no_step_twice(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    settings = {"trackers.tensorboard": {}, "checkpoint": {"every": 1, "best": False}}
    first = train(Markup, out="run", settings=settings)
    doubled = {"rewards.env.weight": 2}
    result = train(Markup, out="run", steps=4, settings=doubled, resume=True, from_step=1)
    left = EventAccumulator("run/branch-1/tensorboard").Reload().Scalars("reward/mean")
    assert [p.value for p in left] == pytest.approx([r["reward/mean"] for r in first.metrics[1:]])
    events = EventAccumulator("run/tensorboard").Reload()
    points = events.Scalars("reward/mean")
    assert [point.step for point in points] == [1, 2, 3, 4]
    assert [p.value for p in points] == pytest.approx(
        [r["reward/mean"] for r in result.metrics[1:]]
    )
    (table,) = events.Tensors("completions/text_summary")
    shown = markdown_to_safe_html(table.tensor_proto.string_val[0].decode())
    assert shown.count("&lt;script&gt;![a](b)") == 16 and "<h1" not in shown


def test_wandb_gets_curves_and_completions_offline(cli, llama, monkeypatch, tmp_path, read_lines):
    import wandb

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = ["--tracker=wandb", "--set=trackers.wandb.mode=offline", "--out=run"]
    done = cli("train", f"{letters.__file__}:Letters", f"--model={llama}", *flags)
    wandb.teardown()
    assert done.code == 0 and "tracker" not in done.err
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    for row in read_lines(Path("run/metrics.jsonl"))[1:]:
        assert json.dumps(row["reward/mean"]).encode() in record.read_bytes()
    (file,) = record.parent.glob("files/media/table/*.json")
    table, episodes = (
        json.loads(file.read_text()),
        read_lines(Path("run/episodes/step-000001.jsonl")),
    )
    rewards = [row[table["columns"].index("reward")] for row in table["data"]]
    assert rewards == [episode["reward"] for episode in episodes[:16]]


@pytest.mark.parametrize(
    ("method", "fault"), [("start", "1/0"), ("log", "1/0"), ("log", "hang()"), ("close", "exit()")]
)
def test_a_trackers_failure_never_stops_training(
    method, fault, train, install, caplog, monkeypatch
):
    source = f"""
        import threading
        from sys import exit

        hang = threading.Event().wait

        class Frail:
            def log(self, step, metrics, episodes):
                pass

            def {method}(self, *arguments):
                {fault}
    """
    install("frail", "[grpohub.trackers]\nfrail = frail:Frail\n", frail=source)
    monkeypatch.setattr(tracking, "TIMEOUT_SECONDS", 0.5)
    assert train(steps=5, settings={"trackers.frail": {}}).metrics[-1]["step"] == 5
    assert caplog.text.count("The tracker 'frail' failed") == 1


def test_a_wrong_name_or_option_is_refused_before_a_model_loads(train):
    for table, hint in (({"wnadb": {}}, "'wandb'"), ({"wandb": {"projekt": "p"}}, "project")):
        with pytest.raises(gh.UsageError, match=f"did you mean.*{hint}"):
            train(model="owner/never-loaded", settings={"trackers": table})
