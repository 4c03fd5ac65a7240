"""How to build a template: an origin and steps. A Dockerfile is translated into one of these."""

import base64
import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from spacebox.model.sandbox.command_limits import MAX_ARGUMENT_BYTES
from spacebox.model.sandbox.spec import MIB, MIN_DISK_MIB, MIN_MEMORY_MIB

MAX_STEPS = 1000
MAX_STAGES = 100
READY_SECONDS = 300
MAX_MOUNTS = 64
MAX_SECRET_BYTES = 500 * 1024
# As a copy's owner, whoever the last `user` step named.
CURRENT_USER = "."


def _text(text: str) -> str:
    if "\0" in text:
        raise ValueError("it must not hold a NUL")
    return text


def _base64(text: str) -> str:
    try:
        base64.b64decode(text, validate=True)
    except ValueError:
        raise ValueError("it must be standard, padded base64") from None
    return text


Text = Annotated[str, Field(max_length=MAX_ARGUMENT_BYTES), AfterValidator(_text)]
Word = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_text)]
Base64Text = Annotated[str, AfterValidator(_base64)]
Variable = Annotated[str, Field(pattern=r"^[^=\x00]{1,128}$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Argv = Annotated[list[Text], Field(min_length=1, max_length=4096)]
# Text goes to the shell; a list runs as it is.
Script = Annotated[Text, Field(min_length=1)] | Argv
StageIndex = Annotated[int, Field(ge=0, lt=MAX_STAGES)]
_Id = Annotated[int, Field(ge=0, lt=2**31)]
_Package = Annotated[str, Field(pattern=r"^[^-\s\x00][^\x00\n]{0,511}$")]


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    def _require_one_of(self, *names: str) -> Self:
        if sum(getattr(self, name) is not None for name in names) != 1:
            raise ValueError(f"it must have exactly one of {', '.join(names)}")
        return self


class Nothing(_StrictModel):
    pass


class FromTemplate(_StrictModel):
    base: Word


class FromImage(_StrictModel):
    reference: Annotated[str, Field(min_length=1, max_length=512)]


class FromArchive(_StrictModel):
    """An uploaded tar of an OCI layout, or what `docker save` writes."""

    blob_sha256: Sha256


class FromStage(_StrictModel):
    index: StageIndex


class FromSnapshot(_StrictModel):
    """A sandbox's files, as they were at the snapshot."""

    id: Annotated[str, Field(pattern=r"^snap_[0-9a-f-]{36}$")]


class Origin(_StrictModel):
    from_template: FromTemplate | None = None
    from_image: FromImage | None = None
    # As FROM means it: a template if there is one of that name and tag, and otherwise an image.
    from_any: FromImage | None = None
    from_archive: FromArchive | None = None
    from_stage: FromStage | None = None
    from_snapshot: FromSnapshot | None = None
    from_scratch: Nothing | None = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        return self._require_one_of(*type(self).model_fields)


class Mount(_StrictModel):
    """What a `run` sees at `target`. Nothing there reaches the template.

    A bind has the content of an uploaded tar, or of `source` in an earlier stage. So does a cache
    at its first use. A secret's `id` names one of the build's secrets.
    """

    type: Literal["bind", "cache", "tmpfs", "secret"]
    target: Word | None = None
    read_only: bool = False
    id: Word | None = None
    archive_sha256: Sha256 | None = None
    single_file: bool = False
    from_stage: StageIndex | None = None
    source: Word = "/"
    # Of a cache's directory, or of a secret's file.
    mode: Annotated[int, Field(ge=0, le=0o7777)] | None = None
    uid: _Id = 0
    gid: _Id = 0
    size_bytes: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    # The variable that holds a secret, and whether the step fails if the build lacks it.
    env: Variable | None = None
    required: bool = False

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type == "secret" and not self.id:
            raise ValueError("a secret needs an id")
        if not (self.target or (self.type == "secret" and self.env)):
            raise ValueError("it needs a target")
        return self._require_one_of("archive_sha256", "from_stage") if self.type == "bind" else self


class Run(_StrictModel):
    command: Script
    user: Word | None = None
    mounts: Annotated[list[Mount], Field(max_length=MAX_MOUNTS)] = []
    network: Literal["default", "none"] = "default"
    # If false, it runs in every build.
    cache: bool = True


class Env(_StrictModel):
    vars: Annotated[dict[Variable, Text], Field(max_length=256)]


class Arg(_StrictModel):
    """A variable for the stage's later steps, and not for sandboxes."""

    name: Variable
    value: Text


class Copy(_StrictModel):
    """One file's bytes, an uploaded tar, or paths of an earlier stage.

    A tar's members are named relative to `dest`. If it is of a `single_file`, `dest` is that
    file's new name, unless it is a directory or ends in a slash.
    """

    dest: Word
    inline_bytes_base64: Base64Text | None = None
    blob_sha256: Sha256 | None = None
    archive_sha256: Sha256 | None = None
    single_file: bool = False
    # The file or directory in the tar that is copied, if not all of it.
    below: Word | None = None
    from_stage: StageIndex | None = None
    sources: Annotated[list[Word], Field(max_length=256)] = []
    # Whether a stage's sources keep their directories, from the root or from a `/./` in them.
    parents: bool = False
    # Patterns for what to leave out of a stage's sources, as in .dockerignore.
    exclude: Annotated[list[Word], Field(max_length=256)] = []
    # USER or USER:GROUP. Without one, files keep the owners that they come with.
    owner: Word | None = None
    # In octal, or symbolic as for chmod.
    mode: Word | None = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if bool(self.sources) != (self.from_stage is not None):
            raise ValueError("from_stage and sources go together")
        if (self.parents or self.exclude) and not self.sources:
            raise ValueError("parents and exclude need from_stage")
        return self._require_one_of(
            "inline_bytes_base64", "blob_sha256", "archive_sha256", "from_stage"
        )


class PackageInstall(_StrictModel):
    manager: Literal["apt", "pip", "npm", "npm_global"]
    packages: Annotated[list[_Package], Field(min_length=1, max_length=1000)]


class PlaywrightInstall(_StrictModel):
    browsers: Annotated[list[_Package], Field(min_length=1, max_length=8)]


class SetRuntime(_StrictModel):
    """Sets the command that every sandbox starts with, and one that succeeds once that is ready.

    What is left out stays as it was.
    """

    command: Script | None = None
    # Whether `command` holds arguments for the base's entrypoint, as a CMD does.
    after_entrypoint: bool = False
    # Whether the build goes on, with a warning, if `command` fails and there is no ready check.
    optional: bool = False
    ready_command: Script | None = None
    no_ready_check: bool = False
    ready_timeout_seconds: Annotated[float, Field(gt=0, le=3600)] | None = None
    user: Word | None = None


class Step(_StrictModel):
    # Names the step in logs and errors.
    label: Annotated[str, Field(max_length=512)] | None = None
    run: Run | None = None
    env: Env | None = None
    arg: Arg | None = None
    copy_files: Copy | None = Field(default=None, alias="copy")
    workdir: Word | None = None
    user: Word | None = None
    shell: Argv | None = None
    # These two are for the Dockerfiles that will be FROM this template.
    entrypoint: Annotated[list[Text], Field(max_length=4096)] | None = None
    onbuild: Text | None = None
    package_install: PackageInstall | None = None
    playwright_install: PlaywrightInstall | None = None
    set_runtime: SetRuntime | None = None
    clear_runtime: Nothing | None = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        return self._require_one_of(*(name for name in type(self).model_fields if name != "label"))

    def describe(self) -> str:
        return self.label or json.dumps(self.model_dump(by_alias=True, exclude_defaults=True))[:200]


class Stage(_StrictModel):
    origin: Origin
    steps: Annotated[list[Step], Field(max_length=MAX_STEPS)] = []
    # Names the origin in logs and errors.
    label: Annotated[str, Field(max_length=512)] | None = None

    @property
    def needs(self) -> set[int]:
        """The earlier stages that it starts or copies from."""
        copied = (step.copy_files.from_stage for step in self.steps if step.copy_files)
        mounted = (mount.from_stage for mount in self.mounts)
        parent = self.origin.from_stage.index if self.origin.from_stage else None
        return {index for index in (parent, *copied, *mounted) if index is not None}

    @property
    def mounts(self) -> list[Mount]:
        return [mount for step in self.steps if step.run for mount in step.run.mounts]


class Metadata(_StrictModel):
    description: Annotated[Text, Field(max_length=1024)] | None = None


class BuildConfig(_StrictModel):
    vcpu: Annotated[int, Field(ge=1)] | None = None
    memory_bytes: Annotated[int, Field(ge=MIN_MEMORY_MIB * MIB)] | None = None
    disk_bytes: Annotated[int, Field(ge=MIN_DISK_MIB * MIB)] | None = None


class Recipe(Stage):
    """A build's stages. The recipe itself is the last one.

    With the `syntax` "dockerfile", `run` is as the current user rather than root, and these are
    words in which quotes and variables are yet to be read: the values of `env` and `arg`,
    `workdir`, `user`, and a copy's `dest`, `sources`, `owner` and `mode`.
    """

    metadata: Metadata | None = None
    build_config: BuildConfig | None = None
    stages: Annotated[list[Stage], Field(max_length=MAX_STAGES)] = []
    syntax: Literal["literal", "dockerfile"] = "literal"

    @property
    def all_stages(self) -> list[Stage]:
        return [*self.stages, self]

    @property
    def blobs(self) -> set[str]:
        found: set[str | None] = set()
        for stage in self.all_stages:
            found.add(stage.origin.from_archive.blob_sha256 if stage.origin.from_archive else None)
            for copy in (step.copy_files for step in stage.steps if step.copy_files):
                found |= {copy.blob_sha256, copy.archive_sha256}
            found |= {mount.archive_sha256 for mount in stage.mounts}
        return {each for each in found if each}

    @property
    def stored_origins(self) -> list[str]:
        """The templates and the snapshots that it starts from."""
        origins = [stage.origin for stage in self.all_stages]
        snapshots = [each.from_snapshot.id for each in origins if each.from_snapshot]
        return [each.from_template.base for each in origins if each.from_template] + snapshots

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        for index, stage in enumerate(self.all_stages):
            if any(needed >= index for needed in stage.needs):
                raise ValueError(f"stage {index} may use only the stages before it")
        return self

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
