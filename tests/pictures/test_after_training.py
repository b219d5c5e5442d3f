"""Exports, checkpoints and model objects see pictures as their run did, and so must a teacher."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import grpohub as gh
import vision
from grpohub.backends.local.build import build_backend
from grpohub.backends.tinker.model import TinkerModel
from grpohub.config.schema import Settings
from grpohub.model.sources import from_folder
from grpohub.registry.scope import Scope
from grpohub.tools.export import export
from grpohub.types.images import Image
from grpohub.types.message_parser import parse_observation
from grpohub.types.messages import Message
from grpohub.types.model_source import Source
from grpohub.types.tokens import Sample
from looking import Looking
from vision import picture, user
from vision_episodes import Conversation, trainer_logprobs

MAX_PIXELS = 300
SYSTEM = "Look closely."


def train(model, settings=(), **arguments):
    settings = {"device": "cpu", "optimizer.warmup": 0, "batch.prompts": 1, **dict(settings)}
    return gh.train(Looking, model=model, steps=1, settings=settings, quiet=True, **arguments)


def trained_policy(run):
    settings = Settings.model_validate({"device": "cpu", "vision": {"max_pixels": MAX_PIXELS}})
    return build_backend(settings, from_folder(run.checkpoint, Scope()))[1]


def episodes(model, settings=()):
    settings = {"device": "cpu", "eval.tasks": 2, **dict(settings)}
    return gh.evaluate(Looking, model=model, settings=settings).episodes


@pytest.mark.long
@pytest.mark.parametrize("name", vision.MODELS)
@pytest.mark.parametrize("own_system", [None, "Be brief."])
def test_transformers_gives_the_trained_logprobs_with_an_export(name, own_system, vision_folder_of):
    run = train(vision_folder_of(name), {"vision.max_pixels": MAX_PIXELS, "chat.system": SYSTEM})
    export(run.path, Path("export"))
    policy = trained_policy(run)
    turn = user("See", picture(0, 16, 16), "now.")
    system = "\n\n".join(filter(None, [SYSTEM, own_system]))
    conversation = Conversation(policy)
    conversation.messages += parse_observation([{"role": "system", "content": system}])
    conversation.prompt(turn)
    conversation.add(conversation.tokens.tokenize_reply(Message.of("assistant", "hello")))
    (branch,) = conversation.tokens.branches
    (expected,) = trainer_logprobs(policy, [Sample([branch], 1.0)])

    processor = vision.processor_of(name, "export")
    model = transformers.AutoModelForImageTextToText.from_pretrained("export")
    messages = [user(own_system, role="system")] if own_system else []
    messages += [turn, user("hello", role="assistant")]
    inputs = processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt"
    )
    ids = inputs["input_ids"][0]
    assert processor.decode(ids[: len(branch.ids)]) == processor.decode(branch.ids)
    places = torch.tensor(branch.trained)
    found = model(**inputs).logits[0].log_softmax(-1)[places - 1, ids[places]]
    assert found.tolist() == pytest.approx(list(expected), abs=1e-4)
    if name.startswith(("qwen", "smolvlm")):
        large = picture(1, 64, 64)
        exported = processor(images=[[large]], text=[processor.image_token])["input_ids"][0]
        trained = policy.image_processor.tokenize(Image.of(large)).ids
        assert list(exported).count(trained[0]) == trained.count(trained[0])


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3-vl", "mistral3"])
def test_a_run_and_its_export_bring_their_limit_on_pixels(name, vision_folder_of):
    run = train(vision_folder_of(name), {"vision.max_pixels": MAX_PIXELS})
    export(run.path, Path("export"))
    as_trained = episodes(run.path, {"vision.max_pixels": MAX_PIXELS})
    assert episodes(run.path) == episodes("export") == as_trained
    assert episodes(run.path, {"vision.max_pixels": 10**6}) != as_trained
    assert "pipeline_tag: image-text-to-text" in Path("export/README.md").read_text()


class OwnClass(transformers.Idefics3ForConditionalGeneration):
    pass


@pytest.mark.long
@pytest.mark.parametrize("kind", [transformers.Idefics3ForConditionalGeneration, OwnClass])
def test_a_model_object_sees_through_the_processor_that_it_is_given(kind, vision_folder_of):
    folder = vision_folder_of("smolvlm")
    processor = vision.processor_of("smolvlm", folder)
    processor.image_processor.size = {"longest_edge": 16}
    given = (kind.from_pretrained(folder), processor)
    one_tile = shutil.copytree(folder, Path("one-tile"))
    change_image_processor(one_tile, size={"longest_edge": 16})
    assert episodes(given) == episodes(one_tile) != episodes(folder)
    assert train(given).metrics[-1]["staleness/kl"] < 1e-6


def change_image_processor(folder, **options):
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


@pytest.mark.long
def test_a_teacher_must_see_pictures_as_its_student_does(vision_folder_of):
    student = vision_folder_of("smolvlm")
    assert abs(train(student, {"teacher.model": str(student)}).metrics[-1]["teacher/kl"]) < 1e-5

    one_tile = shutil.copytree(student, Path("one-tile"))
    change_image_processor(one_tile, size={"longest_edge": 16})
    with pytest.raises(gh.UsageError, match=r"teacher .*one-tile turns a picture .* other tokens"):
        train(student, {"teacher.model": "one-tile"})

    text_config = transformers.AutoConfig.from_pretrained(student).text_config
    transformers.AutoModelForCausalLM.from_config(text_config).save_pretrained("blind")
    transformers.AutoTokenizer.from_pretrained(student).save_pretrained("blind")
    with pytest.raises(gh.UsageError, match=r"teacher .*blind cannot score .* reads only text"):
        train(student, {"teacher.model": "blind"})


def test_tinker_refuses_a_picture_even_for_a_model_that_can_see(vision_folder_of):
    model = TinkerModel(Source(str(vision_folder_of("smolvlm"))), needs_template=True)
    with pytest.raises(gh.UsageError, match="Tinker backend sends only text"):
        Conversation(model).prompt(user(picture(0), "What?"))
