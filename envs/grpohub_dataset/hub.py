"""Datasets on the Hugging Face hub, and folders in its layout."""

import itertools
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpohub as gh
from grpohub_dataset import limits
from grpohub_dataset.converting import files_digest
from grpohub_dataset.fields import listed
from grpohub_dataset.image_paths import DataFolder
from grpohub_dataset.labels import with_labels
from grpohub_dataset.mapped_pages import MappedPages, releasing_while_opening
from grpohub_dataset.split_names import DEFAULT_SPLIT, HELD_OUT_SPLIT, choose_split
from grpohub_dataset.values import first_line

log = logging.getLogger("grpohub.dataset")

BATCH_ROWS = 10_000
SCATTERED_ROWS = 250
"""The batch of a shuffled or filtered table, each of whose rows touches other pages."""
HUB_SECONDS = 30

_MEDIA = re.compile(r"\b(Image|Audio|Video|Pdf|Nifti)\(")


def newest_commit(name: str) -> str | None:
    """None if the hub cannot say. Reading the dataset then uses the cache, or reports why not."""
    import huggingface_hub

    try:
        return huggingface_hub.HfApi().dataset_info(name, timeout=HUB_SECONDS).sha
    except Exception:
        log.debug("The commit of %s could not be found.", name, exc_info=True)
        return None


def load_hub(
    name: str, subset: str | None, split: str, may_lack_subset: bool, commit: str | None = None
) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise gh.UsageError(
            f"{name!r} is no file, and a hub dataset needs the extra grpohub[datasets]."
        ) from error
    try:
        with _bars_only_on_a_terminal(datasets), releasing_while_opening(datasets):
            return _load(datasets, name, subset, split, may_lack_subset, commit)
    except gh.UsageError:
        raise
    except Exception as error:
        raise gh.UsageError(
            f"{name!r} is no file, and cannot be loaded as a hub dataset: {first_line(error)}"
        ) from error


def dataset_digest(table: Any, split: str) -> str | None:
    """A digest of a table that `load_hub` gave, and that nothing has changed since."""
    files = [Path(file["filename"]) for file in table.cache_files]
    return files_digest(files, split, len(table), table.features.to_dict(), table.format)


def cache_folder(name: str, commit: str | None) -> DataFolder:
    """Where the files of a dataset on the hub are, once they are downloaded."""
    from huggingface_hub import constants

    files = Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}")
    return DataFolder(files / "snapshots" / (commit or ""), caches=(files,))


def rows_of_dataset(table: Any) -> Iterator[dict[str, Any]]:
    """Media stay as they are stored, since decoding them is slow and can fail."""
    size = batch_rows(table.data.num_rows, table.data.table.get_total_buffer_size())
    if getattr(table, "_indices", None) is not None:
        size = min(size, SCATTERED_ROWS)
    media = [key for key, feature in table.features.items() if _MEDIA.search(repr(feature))]
    if not media:
        batches = table.iter(size)
    elif table.format["type"] == "custom":
        # The user's transform expects decoded pictures, which are far larger than their files.
        batches = table.iter(1)
    else:
        batches = _undecoded_batches(table, media, size)
    rows = (
        dict(zip(batch, values, strict=True))
        for batch in _releasing(batches, MappedPages(table.data.table))
        for values in zip(*batch.values(), strict=True)
    )
    return with_labels(rows, table.features.to_dict())


def batch_rows(rows: int, size: int) -> int:
    """How many rows to read at once from a table of `size` bytes."""
    return max(1, min(BATCH_ROWS, limits.BATCH_BYTES * rows // max(size, 1)))


def _releasing(batches: Iterator[Any], pages: MappedPages) -> Iterator[Any]:
    for batch in batches:
        pages.release()
        yield batch


def _undecoded_batches(table: Any, media: list[str], size: int) -> Iterator[dict[str, Any]]:
    stored = table.select_columns(media).with_format("arrow").iter(size)
    has_others = len(media) < len(table.column_names)
    others = table.remove_columns(media).iter(size) if has_others else itertools.repeat({})
    for batch, rest in zip(stored, others, strict=has_others):
        # The columns keep their order, which a stored run's digest of its tasks depends on.
        yield dict.fromkeys(table.column_names) | rest | batch.to_pydict()


@contextmanager
def _bars_only_on_a_terminal(datasets: Any) -> Iterator[None]:
    """In a log file, the progress bars of `datasets` would leave control characters."""
    hides_bars = not sys.stderr.isatty() and not datasets.are_progress_bars_disabled()
    if hides_bars:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hides_bars:
            datasets.enable_progress_bars()


def _load(
    datasets: Any,
    name: str,
    subset: str | None,
    split: str,
    may_lack_subset: bool,
    commit: str | None,
) -> Any:
    if Path(name, "state.json").is_file():  # Dataset.save_to_disk wrote this, with no splits.
        choose_split(name, [DEFAULT_SPLIT], split)
        return datasets.load_from_disk(name)
    if Path(name, "dataset_dict.json").is_file():
        tables = datasets.load_from_disk(name)
        return tables[_choose(name, list(tables), split)]
    is_expression = not re.fullmatch(r"[\w.]*", split) or split == "all"  # As in train[:10%].
    try:
        builder = datasets.load_dataset_builder(name, subset, revision=commit)
    except ValueError:
        subsets = datasets.get_dataset_config_names(name, revision=commit)
        if subset in subsets or (subset is None and len(subsets) < 2):
            raise
        if subset and may_lack_subset:
            return _load(datasets, name, None, split, may_lack_subset=False, commit=commit)
        wrong = f"no subset {subset!r}, only" if subset else "the subsets"
        raise gh.UsageError(
            f"{name} has {wrong} {listed(subsets)}; name one with --set env.subset=NAME to train "
            "on, or --set env.eval_subset=NAME to evaluate on."
        ) from None
    files = builder.config.data_files
    if is_expression:
        _convert_parquet(builder)
        return datasets.load_dataset(name, subset, split=split, revision=commit)
    if not files:
        tables = datasets.load_dataset(name, subset, revision=commit)
        return tables[_choose(name, list(tables), split)]
    files = {str(key): list(paths) for key, paths in files.items()}
    split = _choose(name, list(files), split)
    if not Path(name).is_dir():
        _convert_parquet(builder)
        return datasets.load_dataset(name, subset, split=split, revision=commit)
    # Without `data_files`, every other split would be read too, and need the same columns.
    own = {split: files[split]}
    _convert_parquet(datasets.load_dataset_builder(name, subset, data_files=own), "no_checks")
    return datasets.load_dataset(
        name, subset, data_files=own, split=split, verification_mode="no_checks"
    )


def _convert_parquet(builder: Any, verification_mode: str | None = None) -> None:
    """Fill the cache that `load_dataset` reads. By itself, that would buffer each whole file."""
    if not hasattr(builder.config, "fragment_scan_options"):
        return
    import pyarrow as pa
    import pyarrow.dataset

    # As an argument of `load_dataset`, this option would change the name of its cache.
    options = pyarrow.dataset.ParquetFragmentScanOptions(pre_buffer=False)
    builder.config.fragment_scan_options = options
    builder.download_and_prepare(verification_mode=verification_mode)
    pa.default_memory_pool().release_unused()


def _choose(name: str, splits: list[str], split: str) -> str:
    chosen = choose_split(name, splits, split)
    if split != HELD_OUT_SPLIT and chosen.lower() != split.lower():
        log.warning("%s has no split %r, so its only split, %r, is used.", name, split, chosen)
    return chosen
