"""The training backend whose weights, gradients and optimizer are on a Tinker server."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from grpohub.algorithm.diagnostics import Staleness
from grpohub.backends.local.learning.optimizer import scheduled_lr
from grpohub.backends.protocol import Groups, Logprobs, LossConfig
from grpohub.backends.tinker.adapter import Adapter, SavedWeights, WeightedSequence
from grpohub.backends.tinker.loss import branches_of, weigh_tokens
from grpohub.backends.tinker.probe import NO_CLIP, Reduction
from grpohub.backends.tinker.storage import TEMPORARY_SECONDS, Storage
from grpohub.config import schema
from grpohub.errors import RunError, UsageError
from grpohub.model.preprocessing import Preprocessor
from grpohub.runs import tinker_checkpoint
from grpohub.runs.checkpoints import short_name
from grpohub.runs.reading import read_record
from grpohub.types.sampling import Weights

log = logging.getLogger(__name__)


class TinkerBackend:
    """A `TrainingBackend`. `reduction` and `samples_in_place` are what `probe.py` has measured."""

    def __init__(
        self,
        trainer: Adapter,
        storage: Storage,
        preprocessor: Preprocessor,
        optimizer: schema.Optimizer,
        reduction: Reduction | None,
        samples_in_place: bool,
    ) -> None:
        self.version = 0
        self._trainer = trainer
        self._storage = storage
        self._preprocessor = preprocessor
        self._optimizer = optimizer
        self._reduction = reduction
        """None if it could not be measured. The server is then taken to sum, as its API says."""
        self._samples_in_place = samples_in_place
        self._pending: list[WeightedSequence] = []
        self._staleness: Staleness | None = None
        self._reference: Adapter | None = None
        self._copy: SavedWeights | None = None

    def forward_backward(self, groups: Groups, loss: LossConfig) -> dict[str, float]:
        """Compute the loss. The backward pass waits for `optim_step`, which knows all sequences."""
        if self._staleness is None and loss.clip_range is not None:
            self._staleness = Staleness(*loss.clip_range)
        logprobs = self._trainer.logprobs([branch.ids for branch in branches_of(groups)])
        sequences, metrics = weigh_tokens(groups, logprobs, loss, self._staleness)
        self._pending += sequences
        return metrics

    def optim_step(self, progress: float) -> dict[str, float]:
        optimizer = self._optimizer
        lr = scheduled_lr(optimizer, self.version, progress)
        sequences = self._pending
        self._pending = []
        if not sequences:
            return {"lr": lr, "grad_norm": 0.0}
        if not all(np.isfinite(sequence.weights).all() for sequence in sequences):
            log.warning("The gradient is not finite, so this update is skipped.")
            return {"lr": lr, "grad_norm": math.nan}
        self._trainer.backward(_undo_reduction(sequences, self._reduction or Reduction()))
        grad_norm = self._trainer.optim_step(
            learning_rate=lr,
            beta1=optimizer.betas[0],
            beta2=optimizer.betas[1],
            eps=optimizer.eps,
            weight_decay=optimizer.weight_decay,
            grad_clip_norm=optimizer.clip or NO_CLIP,
        )
        self.version += 1
        if grad_norm is None:
            return {"lr": lr}
        if not math.isfinite(grad_norm):
            raise RunError(
                "the Tinker server applied a gradient that is not finite, which spoils the "
                "weights; resume from the last checkpoint, or start anew with a lower optimizer.lr."
            )
        return {"lr": lr, "grad_norm": grad_norm}

    def staleness_metrics(self) -> dict[str, float | None]:
        assert self._staleness is not None
        return self._staleness.metrics([self._staleness.take()])

    def logprobs(self, groups: Groups, temperature: float, reference: bool = False) -> Logprobs:
        """The temperature is 1, because `check_loss` refuses any other before the run starts."""
        adapter = self._reference if reference and self._reference else self._trainer
        return sampled_logprobs(adapter, groups)

    def update_reference(self) -> None:
        self._reference = self._reference or self._trainer.fresh()
        self._reference.load_state(self._trainer.save_state(TEMPORARY_SECONDS))

    def weights(self, copy: bool = False) -> Weights:
        """A copy is saved on the server. Otherwise, only the trainer's present version is given."""
        return self.saved_weights() if copy else Weights(self.version, {})

    def saved_weights(self) -> SavedWeights:
        """The present version, saved on the server so that it can be sampled from later."""
        if self._copy is None or self._copy.version != self.version:
            is_state = self._samples_in_place
            save = self._trainer.save_state if is_state else self._trainer.save_for_sampler
            self._copy = SavedWeights(self.version, {}, save(TEMPORARY_SECONDS), is_state)
        return self._copy

    def save(self, folder: Path, state_file: Path, lagged: Sequence[Weights]) -> None:
        """Write the tokenizer, and the paths under which the server keeps all tensors."""
        self._storage.delete_unused()
        saved = [weights for weights in lagged if isinstance(weights, SavedWeights)]
        run = _run_of(folder)
        record = tinker_checkpoint.TinkerCheckpoint(
            url=self._trainer.service.url,
            model=self._trainer.model,
            rank=self._trainer.rank,
            state=self._trainer.save_state(),
            sampler_weights=self._trainer.save_for_sampler(),
            reference=self._reference.save_state() if self._reference else None,
            lagged={old.version: old.path for old in saved if old.is_state},
            lagged_sampler_weights={old.version: old.path for old in saved if not old.is_state},
            run=run,
        )
        self._storage.add(run, record)
        self._preprocessor.save(folder)
        text = record.model_dump_json(indent=2) + "\n"
        (folder / tinker_checkpoint.FILE).write_text(text, encoding="utf-8")

    def load(self, state_file: Path, version: int, lagged: Sequence[int]) -> list[Weights]:
        path = state_file.with_name(tinker_checkpoint.FILE)
        record = read_record(tinker_checkpoint.TinkerCheckpoint, path)
        paths = record.lagged | record.lagged_sampler_weights
        if not paths.keys() >= set(lagged):
            raise UsageError(
                f"{path} lacks the lagged weights, so the run cannot continue exactly. "
                f"To start a new one from its weights: --model {short_name(path.parent)}"
            )
        self._trainer.load_state(record.state, with_optimizer=True)
        # A run that had no KL penalty so far keeps the weights that it loaded as its reference.
        if self._reference is not None and record.reference is not None:
            self._reference.load_state(record.reference)
        self._storage.resume(_run_of(path.parent), record)
        self.version = version
        self._copy = None
        return [SavedWeights(old, {}, paths[old], old in record.lagged) for old in lagged]

    def describe(self) -> list[str]:
        if self._reduction is None:
            return ["The server reports no gradient norm, so it is taken to sum the loss."]
        if self._reduction == Reduction():
            return ["The server sums the loss."]
        return ["The server averages the loss, which the weights of the tokens undo."]


def sampled_logprobs(adapter: Adapter, groups: Groups) -> Logprobs:
    """The log-prob of each sampled token under this adapter."""
    rows = iter(adapter.logprobs([branch.ids for branch in branches_of(groups)]))

    def of_branch(trained: Sequence[int]) -> list[float]:
        return next(rows)[np.array(trained, np.int64) - 1].tolist()

    return [
        [[value for b in sample.branches for value in of_branch(b.trained)] for sample in group]
        for group in groups
    ]


def _run_of(checkpoint_folder: Path) -> Path:
    return checkpoint_folder.resolve().parents[1]


def _undo_reduction(
    sequences: Sequence[WeightedSequence], reduction: Reduction
) -> list[WeightedSequence]:
    scaled = []
    for sequence in sequences:
        divisor = reduction.divisor(len(sequence.weights), len(sequences))
        scaled.append(sequence._replace(weights=sequence.weights * divisor))
    return scaled
