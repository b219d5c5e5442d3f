"""`grpohub export`: a run's weights as one plain transformers model."""

from pathlib import Path
from typing import Any

import jinja2

from grpohub.chat.template import ChatTemplate
from grpohub.chat.template_preamble import CHAT_SETTINGS_FILE, add_preamble
from grpohub.config.parsing import read_file
from grpohub.errors import RunError, UsageError, describe, within
from grpohub.evaluation.metrics import WIN_RATE
from grpohub.model.chat_templates import read_template, set_template
from grpohub.model.given_models import find_saved_base
from grpohub.model.sources import from_folder, from_step
from grpohub.model.transformers4 import use_older_names
from grpohub.registry.files import label_of
from grpohub.registry.scope import Scope
from grpohub.rollout.model_policies import build_chat
from grpohub.runs import checkpoints, disk
from grpohub.runs.changes import comparable_from, read_changes
from grpohub.runs.names import find_step, split_tag
from grpohub.runs.reading import read_about, read_metrics
from grpohub.runs.tinker_checkpoint import require_local_weights
from grpohub.runs.trained_chat import TrainedChat, read_trained_chat
from grpohub.types.model_source import Source

_CARD = jinja2.Template(
    """\
---
library_name: transformers
pipeline_tag: {{ "image-text-to-text" if can_see else "text-generation" }}
{% if on_hub %}base_model: {{ base | tojson }}
{% endif %}tags: [grpohub]
---

# {{ name | e }}

{{ base | e }}, trained with `grpohub {{ command }}` for {{ step }} steps on
{{ envs | join(", ") | e }}.
{% if continues %}It started from a checkpoint of an earlier run, which is step 0 here.
{% endif %}{% if rewards %}The reward is made of: {{ rewards | join(", ") | e }}.
{% endif -%}
{% if scores %}
| step | held-out reward |
|---|---|
{% for row in scores %}| {{ row.step }} | {{ "%.3f" % row["eval/reward"] }} |
{% endfor %}{% if has_win_rate %}
A relative reward counts in it as a win rate against the run's earlier weights, where 0.5 is a tie.
{% endif %}{% endif %}
The weights are {{ dtype }}, with any adapter merged. 16 bits round small updates away, so evaluate
again at the precision that you serve. The base model's licence and limits still apply.
{% if quantization == "nf4" %}
The adapter was trained with QLoRA, and is merged into the dequantised NF4 weights.
{% endif %}{% if chat.system %}
The chat template adds the system prompt of the training.
{% elif chat.envs.values() | selectattr("system") | list %}
The environments had different system prompts. Send yours from `{{ settings_file }}`.
{% endif %}{% if chat.renderer %}
It was trained with the renderer {{ chat.renderer | e }} in place of the chat template.
{% endif %}{% if chat.max_pixels %}
In training, pictures of more than {{ chat.max_pixels }} pixels were scaled down to that.
{% endif %}{% if has_stop_strings %}
Replies end at the `stop_strings` in `generation_config.json`. For these, transformers' `generate`
needs the argument `tokenizer`, and a server needs them as a request's `stop`.
{% endif %}"""
)


def export(given: Path, out: Path, dtype: str = "float32") -> str:
    """Export `RUN`, `RUN:best`, `RUN:STEP` or a checkpoint's folder, and return its lasting name.

    `dtype` is the name of a torch dtype, or "auto" for the base model's own.
    """
    out = out.expanduser().absolute()
    run, step, name, source = _find_weights(given)
    about = read_about(run)
    disk.check_empty(out)
    config = read_file(run / "config.toml")
    require_local_weights(source, "`grpohub export`", "download them with Tinker's own tools.")
    base = checkpoints.read_state(Path(name)).base if step else source.base

    # This imports torch, which takes seconds.
    from grpohub.model.merging import load_merged, published_dtype
    from grpohub.model.multimodal import towers
    from grpohub.model.saving import model_tensors, save_pretrained

    if dtype == "auto" and source.factory is not None:
        raise UsageError(
            f"the model plugin {base!r} has no published dtype for --dtype auto; name one, such as "
            "--dtype bfloat16."
        )
    with within("--dtype auto reads the base model's config"):
        if dtype == "auto":
            dtype = published_dtype(find_saved_base(base, Path(name)) if step else base)
    trained = read_trained_chat(name)
    assert trained is not None
    model, preprocessor = load_merged(source, dtype)
    _apply_chat_settings(model, preprocessor.tokenizer, trained)
    preprocessor.limit_pixels(model.config, trained.max_pixels)
    on_hub = not source.factory and not Path(base).is_absolute() and not Path(base).exists()
    scores = _scores(run, step)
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
        continues=Path(config["model"]).parent.name == "checkpoints",
        rewards=[
            label_of(label)
            for label, table in config.get("rewards", {}).items()
            if table.get("weight")
        ],
        scores=scores,
        has_win_rate=any(WIN_RATE in key for row in scores for key in row),
        chat=trained,
        can_see=bool(towers(model)),
        settings_file=CHAT_SETTINGS_FILE,
        has_stop_strings=bool(model.generation_config.stop_strings),
    )
    # The export's tokenizer has the template now.
    settings = trained.model_dump_json(indent=2, exclude={"template"})
    try:
        with disk.writing_folder(out) as draft:
            save_pretrained(model, draft, model_tensors(model, {}))
            preprocessor.save(draft)
            use_older_names(draft)
            (draft / CHAT_SETTINGS_FILE).write_text(settings + "\n", encoding="utf-8")
            (draft / "README.md").write_text(card + "\n", encoding="utf-8")
    except Exception as error:  # safetensors and tokenizers have their own errors for a full disk
        raise RunError(f"cannot write {out}: {describe(error)}") from error
    return name


def _find_weights(given: Path) -> tuple[Path, int, str, Source]:
    """The run, the step, the lasting name and the source."""
    if (found := find_step(given)) is not None:
        return *found, found.lasting_name, from_step(found, Scope())
    folder, tag = split_tag(given)
    if tag is not None or not (folder / checkpoints.STATE).exists():
        read_about(folder)  # This raises, and names any run inside the folder.
    folder = folder.resolve()
    source = from_folder(folder, Scope())
    return folder.parents[1], checkpoints.read_state(folder).step, str(folder), source


def _scores(run: Path, step: int) -> list[dict[str, Any]]:
    """The held-out scores to show: that of the step, and that of step 0 if the two compare."""
    steps = (0, step) if comparable_from(read_changes(run), step) == 0 else (step,)
    rows = read_metrics(run)
    return [row for row in rows if row["step"] in steps and row.get("eval/reward") is not None]


def _apply_chat_settings(model: Any, tokenizer: Any, trained: TrainedChat) -> None:
    """Put the run's prompts and stop tokens where transformers and servers look for them."""
    from grpohub.model.preprocessing import named_end_ids

    if trained.template:
        set_template(tokenizer, read_template(trained.template))
    generation = model.generation_config
    end_ids = named_end_ids(tokenizer, model.config, generation)
    chat = build_chat(trained.renderer, tokenizer, end_ids, trained.template_kwargs)
    generation.eos_token_id = [chat.end_of_turn_id, *sorted(chat.stop_ids - {chat.end_of_turn_id})]
    generation.stop_strings = list(filter(None, [chat.end_text, *trained.stop])) or None
    # Some servers read only these two. A template that writes `eos_token` needs it unchanged.
    if chat.end_of_turn_id not in end_ids and "eos_token" not in str(tokenizer.chat_template):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(chat.end_of_turn_id)
        model.config.get_text_config().eos_token_id = chat.end_of_turn_id
    reads_strings = isinstance(chat, ChatTemplate) and not chat.needs_content_parts
    add_preamble(tokenizer, trained.system, trained.template_kwargs, reads_strings)
