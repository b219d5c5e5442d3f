"""`grpohub export`: a run's weights as one plain transformers model."""

from pathlib import Path

import jinja2

from grpohub.api.errors import RunError, UsageError, describe, within
from grpohub.factories.model_objects import find_saved_base
from grpohub.factories.sources import from_folder
from grpohub.hub.files import label_of
from grpohub.hub.scope import Scope
from grpohub.policy.tinker.checkpoint import require_local_weights
from grpohub.runs import checkpoints, disk
from grpohub.runs.changes import comparable_from, read_changes
from grpohub.runs.reading import read_about, read_metrics
from grpohub.settings.layers import read_file

_CARD = jinja2.Template(
    """\
---
library_name: transformers
pipeline_tag: text-generation
{% if on_hub %}base_model: {{ base | tojson }}
{% endif %}tags: [grpohub]
---

# {{ name | e }}

{{ base | e }}, trained with `grpohub {{ command }}` for {{ step }} steps on
{{ envs | join(", ") | e }}.
{% if scores %}
| step | held-out reward |
|---|---|
{% for row in scores %}| {{ row.step }} | {{ "%.3f" % row["eval/reward"] }} |
{% endfor %}{% endif %}
The weights are {{ dtype }}, with any adapter merged. 16 bits round small updates away, so evaluate
again at the precision that you serve. The base model's licence and limits still apply.
{% if quantization == "nf4" %}
The adapter was trained with QLoRA, and is merged into the dequantised NF4 weights.
{% endif %}"""
)


def export(given: Path, out: Path, dtype: str = "float32") -> Path:
    """Export the checkpoint `given`, or a run's newest one, and return that checkpoint.

    `dtype` is the name of a torch dtype, or "auto" for the base model's own.
    """
    given = given.expanduser()
    out = out.expanduser().absolute()
    run = given.resolve().parents[1] if (given / checkpoints.STATE).exists() else given
    about = read_about(run)
    checkpoint = checkpoints.latest(run) if run == given else given
    disk.check_empty(out)
    config = read_file(run / "config.toml")
    source = from_folder(checkpoint.resolve(), Scope())
    step = checkpoints.read_state(checkpoint).step
    require_local_weights(source, "`grpohub export`", "download them with Tinker's own tools.")

    base = checkpoints.read_state(checkpoint).base

    from grpohub.policy.merging import load_merged, published_dtype

    if dtype == "auto" and source.factory is not None:
        raise UsageError(
            f"the model plugin {base!r} has no published dtype for --dtype auto; name one, such as "
            "--dtype bfloat16."
        )
    with within("--dtype auto reads the base model's config"):
        if dtype == "auto":
            dtype = published_dtype(find_saved_base(base, checkpoint.resolve()))
    model, preprocessor = load_merged(source, dtype)
    on_hub = not source.factory and not Path(base).is_absolute() and not Path(base).exists()
    scores = [row for row in read_metrics(run) if row.get("eval/reward") is not None]
    # Step 0's score says nothing beside one that other settings gave.
    shown = (0, step) if comparable_from(read_changes(run), step) == 0 else (step,)
    card = _CARD.render(
        name=out.name,
        # The card may be published, and a local path is private.
        base=base if on_hub else Path(base).name,
        on_hub=on_hub,
        command=about.command,
        step=step,
        dtype=dtype,
        quantization=source.quantization,
        envs=list(config.get("envs", ())) or [label_of(config.get("environment", ""))],
        scores=[row for row in scores if row["step"] in shown],
    )
    try:
        with disk.writing_folder(out) as draft:
            model.save_pretrained(draft)
            preprocessor.save(draft)
            (draft / "README.md").write_text(card + "\n", encoding="utf-8")
    except Exception as error:  # safetensors and tokenizers have their own errors for a full disk
        raise RunError(f"cannot write {out}: {describe(error)}") from error
    return checkpoint
