"""The tasks to train and to evaluate on. Each source is read when it is first needed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import grpohub as gh
from grpohub_dataset import objects
from grpohub_dataset.converting import convert
from grpohub_dataset.image_paths import SourceRow
from grpohub_dataset.image_store import ImageStore
from grpohub_dataset.options import Options
from grpohub_dataset.readers import RowSource, is_local_file
from grpohub_dataset.records import RecordFile
from grpohub_dataset.row_parser import RowParser
from grpohub_dataset.split_names import DEFAULT_SPLIT, HELD_OUT_SPLIT
from grpohub_dataset.task_table import TaskTable, write_tasks


class Splits:
    def __init__(self, options: Options) -> None:
        wanted = options.column_names
        self._options = options
        self._source = RowSource(
            wanted, options.encoding, options.subset, commits=options.commits or {}
        )
        self._told: set[str] = set()

    def __reduce__(self) -> tuple[type, tuple[Options]]:
        """A pickle has no rows. Another process reads them itself, if it asks for tasks."""
        return Splits, (self._options,)

    def __getitem__(self, split: str) -> Sequence[gh.Task]:
        if split not in ("train", "eval"):
            raise gh.UsageError(
                f"the tasks are 'train' and 'eval'; to evaluate on a dataset's split {split!r}, "
                f"--set env.eval_split={split}"
            )
        return self._train if split == "train" else self._eval

    @cached_property
    def _train(self) -> Sequence[gh.Task]:
        options = self._options
        if not options.has_main_source:
            raise gh.UsageError(
                "there is nothing to train on; name a file or dataset with --set env.path=FILE."
            )
        if options.only_evaluates:
            raise gh.UsageError(
                "env.held_out = 1 leaves nothing to train on; it is for `grpohub eval`."
            )
        if options.has_eval_source:
            return self.table.without(self._eval_table)
        return self.table.split(options.held_out, held_out=False)

    @cached_property
    def _eval(self) -> Sequence[gh.Task]:
        if self._options.has_eval_source:
            return self._eval_table.everything()
        if self._options.only_evaluates:
            return self.table.everything()
        return self.table.split(self._options.held_out, held_out=True)

    @cached_property
    def table(self) -> TaskTable:
        """Every row of `env.path` or `env.rows`."""
        return self._read(self._source, self._options.path, self._options.split)

    @cached_property
    def _eval_table(self) -> TaskTable:
        options = self._options
        default_split = DEFAULT_SPLIT if options.has_main_source else options.split
        if default_split == DEFAULT_SPLIT and options.version > 1:
            default_split = HELD_OUT_SPLIT
        source = self._source
        if options.eval_subset:
            source = replace(source, subset=options.eval_subset)
        elif options.eval_path and options.path and not is_local_file(options.path):
            source = replace(source, may_lack_subset=True)
        name = options.eval_path or options.path
        return self._read(source, name, options.eval_split or default_split)

    def _read(self, source: RowSource, name: str, split: str) -> TaskTable:
        """An empty name means `env.rows`."""
        options = self._options
        opened = source.open(name, split) if name else options.rows.open(split)
        given_images = () if name else options.rows.images
        name = name or objects.NAME
        rules = (options.column_names, options.any_of, options.answer_format)

        def write(rows: Iterator[SourceRow], file: RecordFile) -> None:
            images = ImageStore(file["images"], given_images)
            write_tasks(name, RowParser(*rules).parse(name, rows, images), file)

        file = convert(opened, ("tasks", name, rules), write, self._told)
        return TaskTable(file, ImageStore(file["images"], given_images))
