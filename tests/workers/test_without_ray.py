"""What goes to a worker, and the mistakes that show before Ray starts."""

import pickle
import threading
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import pytest

import grpohub as gh
from configs import config_of, spec_of
from grpohub.evaluation.models import Model, eval_policies
from grpohub.rollout.actors import cluster, surroundings
from grpohub.rollout.actors.packed_envs import PackedEnvs, _find
from grpohub.rollout.actors.pickling import dumps_for_worker
from grpohub.types.token_masks import TokenMask
from letters import Letters

ON_WORKERS = {"rollout.workers": 1}


def test_what_does_not_pickle_is_named():
    lock = threading.Lock()

    def guarded(episode):
        with lock:
            return 1.0

    with pytest.raises(gh.UsageError, match=r"the reward 'guarded' must be picklable.*lock"):
        gh.evaluate(Letters, solve=True, rewards=[guarded], settings=ON_WORKERS)


@pytest.mark.parametrize("installed", [None, "2.52.0"])
def test_a_missing_or_old_ray_gives_the_command_that_installs_it(monkeypatch, installed):
    def version(package, real=metadata.version):
        return real(package) if package != "ray" else installed or real("no-such-package")

    monkeypatch.setattr(cluster.metadata, "version", version)
    with pytest.raises(gh.UsageError, match=r"extra `ray`: pip install 'ray>=2\.61'"):
        gh.evaluate(Letters, solve=True, settings=ON_WORKERS)


def test_a_worker_refuses_other_code_than_the_runs():
    source = (
        "import grpohub as gh\n"
        "class Mine(gh.SingleTurnEnv):\n"
        "    rewards = {'own': gh.Reward(lambda episode: 1)}\n"
    )
    Path("mine.py").write_text(source)
    packed = PackedEnvs.of([spec_of("mine.py:Mine")])
    assert packed.unpack()[0].rewards["own"](None) == 1
    Path("mine.py").write_text(source.replace(": 1", ": 2"))
    _find.cache_clear()
    with pytest.raises(gh.UsageError, match=r"other code .* environment 'Mine', in mine\.py"):
        packed.unpack()


def test_what_an_environment_and_a_reward_share_in_a_script_they_share_on_a_worker():
    seen = []

    class Noting(Letters):
        def note(self):
            seen.append(1)

    def count(episode):
        return len(seen)

    (spec,) = PackedEnvs.of([spec_of(Noting, rewards=[count])]).unpack()
    spec.env.note()
    assert (spec.rewards["count"](None), seen) == (1, [])


SETS_A_GLOBAL = """
INDEX = None

class Loading(Letters):
    @classmethod
    def load(cls, config):
        global INDEX
        INDEX = "loaded"

class Reading(Letters):
    def index(self):
        return INDEX
"""


def test_a_later_environment_keeps_the_globals_that_an_earlier_one_has_set_in_load():
    script = {"__name__": "__main__", "Letters": Letters}
    exec(SETS_A_GLOBAL, script)
    specs = [spec_of(script[name]) for name in ("Loading", "Reading")]
    script["INDEX"] = None
    assert PackedEnvs.of(specs).unpack()[1].env.index() == "loaded"


def test_a_worker_refuses_another_grpohub(monkeypatch):
    of_run = surroundings.Surroundings.of_this_process()
    monkeypatch.setattr(surroundings, "_versions", lambda: {"grpohub": "with the digest 0"})
    with pytest.raises(gh.UsageError, match="it has grpohub with the digest 0, but the run has"):
        of_run.enter()


def test_a_worker_gets_keys_but_not_the_variables_of_a_rank_or_a_machine(monkeypatch):
    names = {"MY_API_KEY", "RANK", "TORCHELASTIC_RUN_ID", "CUDA_VISIBLE_DEVICES", "RAY_AUTH_TOKEN"}
    for name in names:
        monkeypatch.setenv(name, "0")
    assert surroundings.Surroundings.of_this_process().variables.keys() & names == {"MY_API_KEY"}


def test_a_worker_loads_what_episodes_use_and_not_a_datasets_rows(monkeypatch):
    monkeypatch.setattr("grpohub_dataset.limits.BATCH_BYTES", 10_000)
    rows = [{"prompt": f"Say {number}.", "answer": str(number)} for number in range(2000)]
    packed = PackedEnvs.of([spec_of(rows)])
    assert len(pickle.dumps(packed)) < len(pickle.dumps(rows)) / 4
    assert "shared" not in vars(packed.unpack()[0].env)
    assert "shared" in vars(PackedEnvs.of([spec_of("gym:FrozenLake-v1")]).unpack()[0].env)


def test_equal_masks_from_another_process_are_one_object():
    mask = TokenMask.of(b"\x03\x00")
    assert pickle.loads(pickle.dumps(mask)) is mask


def test_an_endpoints_policy_is_built_again_on_a_worker_with_its_share_of_the_requests():
    settings = {"rollout.workers": 4, "eval.temperature": 0.5, "sampling.stop": ["</a>"]}
    model = Model("model", url="http://127.0.0.1:9/v1")
    with ExitStack() as stack:
        (policy,) = eval_policies(config_of(Letters, settings=settings), model, stack).values()
        copy = pickle.loads(dumps_for_worker(policy))
    assert (copy._fields["temperature"], list(copy._stop)) == (0.5, ["</a>"])
    assert copy._threads._max_workers == 4
    copy.close()
