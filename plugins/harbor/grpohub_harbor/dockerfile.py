"""Reading a Dockerfile as steps that a workspace can take, and refusing one that it cannot."""

import io
import json
import posixpath
import re
import shlex
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dockerfile_parse import DockerfileParser
from dockerfile_parse.util import WordSplitter, extract_key_values

import grpohub as gh

# Harbor replaces the image's command, and has a health check of its own.
WITHOUT_EFFECT = {"COMMENT", "CMD", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL"}
ROOT_USERS = (None, 0, "0", "0:0", "root", "root:root")
SYSTEM_FOLDERS = ("bin", "dev", "etc", "lib", "lib64", "packages", "proc", "usr")

_HEREDOC = re.compile(r"""(?:^|\s)\d*<<-?["']?[A-Za-z_]""")
_MODIFIER = re.compile(r"\$\{\w+[^\w}]")
_DOWNLOAD = re.compile(
    r"""
    \b(?:apt|apt-get|apk|dnf|yum|conda|mamba|pip[\d.]*|pipx|npm|yarn|pnpm|gem|cargo)
        (?:\s+-\S+)*\s+(?:install|update|add|ci)\b(?!.*--(?:no-index|offline))
    | \buv\s+(?:add|sync|tool)\b | \buvx\s
    | \b(?:curl|wget|git\s+clone)\s.*\bhttps?://(?!localhost|127\.|0\.0\.0\.0)
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Run:
    command: str
    folder: str
    variables: Mapping[str, str]


@dataclass(frozen=True)
class MakeFolder:
    path: str


@dataclass(frozen=True)
class Copy:
    source: Path
    target: str
    """It ends in a slash if it is a folder to copy into."""


@dataclass
class Recipe:
    """What a Dockerfile starts from, what it does, and how it leaves the container."""

    context: Path
    variables: dict[str, str]
    base: str | None = None
    folder: str = "/"
    steps: list[Run | MakeFolder | Copy] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)
    global_arguments: dict[str, str] = field(default_factory=dict)
    """Those before FROM, which later lines see only if they declare them again."""


def read_dockerfile(path: Path, variables: Mapping[str, str]) -> Recipe:
    """The recipe of an image whose base has these variables."""
    if any(path.parent.glob("*.dockerignore")):
        raise gh.UsageError(
            f"{path.parent.name} has a .dockerignore, which a workspace cannot apply"
        )
    recipe = Recipe(path.parent.resolve(), dict(variables))
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    # Docker skips a blank line inside an instruction, and this parser skips only a comment.
    text = re.sub(r"(?m)^[ \t]*$", "#", text)
    for line in DockerfileParser(fileobj=io.BytesIO(text.encode())).structure:
        if line["instruction"] in WITHOUT_EFFECT:
            continue
        try:
            _apply(recipe, line["instruction"], line["value"].strip())
        except ValueError as error:
            where = f"line {line['startline'] + 1} of {path.parent.name}/Dockerfile"
            raise gh.UsageError(f"{where}, {line['content'].strip()!r:.100}, {error}") from None
    if recipe.base is None:
        raise gh.UsageError(f"{path.parent.name}/Dockerfile has no FROM")
    return recipe


def first_download(script: str) -> str | None:
    """The first line of a shell script that installs packages or fetches a URL."""
    lines = (line.strip() for line in script.replace("\\\n", " ").splitlines())
    return next((line for line in lines if line[:1] != "#" and _DOWNLOAD.search(line)), None)


def _apply(recipe: Recipe, instruction: str, value: str) -> None:
    if _HEREDOC.search(value):
        raise ValueError("has a here-document, which only Docker builds")
    if instruction == "FROM":
        value = re.sub(r"^--platform=\S+\s+", "", value)
    if value.startswith("--"):
        raise ValueError(f"has the flag {value.split()[0]}, which only Docker builds")
    if instruction != "RUN" and _MODIFIER.search(value):
        raise ValueError("has a variable with a modifier, which only Docker expands")
    match instruction:
        case "FROM" if recipe.base is None:
            recipe.base = _words(recipe, value)[0]
            recipe.global_arguments = recipe.arguments
            recipe.arguments = {}
        case "FROM":
            raise ValueError("starts a second stage, which only Docker builds")
        case "ARG" if "=" in value:
            recipe.arguments |= _pairs(recipe, value)
        case "ARG":
            known = recipe.global_arguments
            recipe.arguments |= {name: known[name] for name in value.split() if name in known}
        case "ENV":
            recipe.variables |= _pairs(recipe, value)
        case "WORKDIR":
            recipe.folder = _path(recipe, " ".join(_words(recipe, value)))
            recipe.steps.append(MakeFolder(recipe.folder))
        case "VOLUME":
            recipe.steps += [MakeFolder(_path(recipe, word)) for word in _words(recipe, value)]
        case "COPY" | "ADD":
            recipe.steps += _copies(recipe, _words(recipe, value), unpacks=instruction == "ADD")
        case "RUN":
            command = shlex.join(_json_list(value) or ["/bin/sh", "-c", value])
            if first_download(command):
                raise ValueError("installs or downloads something, and a workspace has no network")
            recipe.steps.append(Run(command, recipe.folder, recipe.arguments | recipe.variables))
        case "USER":
            if value not in ROOT_USERS:
                raise ValueError("needs a second user, and a workspace has only one")
        case _:
            raise ValueError("is an instruction that only Docker follows")


def _json_list(value: str) -> list[str] | None:
    try:
        words = json.loads(value)
    except ValueError:
        return None
    return list(map(str, words)) if isinstance(words, list) else None


def _words(recipe: Recipe, value: str) -> list[str]:
    if (words := _json_list(value)) is not None:
        return [WordSplitter(w, recipe.arguments, recipe.variables).dequote() for w in words]
    return list(WordSplitter(value, recipe.arguments, recipe.variables).split()) or [""]


def _pairs(recipe: Recipe, value: str) -> dict[str, str]:
    return dict(extract_key_values(True, recipe.arguments, recipe.variables, value))


def _path(recipe: Recipe, path: str) -> str:
    absolute = posixpath.normpath(posixpath.join(recipe.folder, path))
    if (top := absolute.lstrip("/").split("/")[0]) in SYSTEM_FOLDERS:
        raise ValueError(f"writes in /{top}, which is read-only in a workspace")
    return absolute


def _copies(recipe: Recipe, words: list[str], unpacks: bool) -> list[Copy]:
    *patterns, target = words
    sources = []
    for pattern in patterns:
        if unpacks and "://" in pattern:
            raise ValueError("fetches its source, and a workspace has no network")
        relative = posixpath.normpath(f"/{pattern}").lstrip("/")
        found = sorted(recipe.context.glob(relative)) if relative else [recipe.context]
        if not found or not all(path.resolve().is_relative_to(recipe.context) for path in found):
            raise ValueError(f"copies {pattern}, which is not in the Dockerfile's folder")
        sources += found
    if not sources:
        raise ValueError("needs a source and a destination")
    if unpacks and any(map(_is_archive, filter(Path.is_file, sources))):
        raise ValueError("unpacks an archive, which only Docker does")
    is_folder = len(sources) > 1 or posixpath.basename(target) in ("", ".", "..")
    absolute = _path(recipe, target).rstrip("/") + ("/" if is_folder else "")
    return [Copy(source, absolute or "/") for source in sources]


def _is_archive(path: Path) -> bool:
    # Docker goes by the content, and also knows zstd.
    return tarfile.is_tarfile(path) or path.suffix in (".zst", ".tzst")
