"""Resolves a recipe's origins when its build is accepted, so a tag that moves changes nothing."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from spacebox.control.ownership import owned_snapshot
from spacebox.control.templates import releases
from spacebox.model.errors import ConflictError, FailedPreconditionError, InvalidRequestError
from spacebox.model.templates import references
from spacebox.model.templates.builds import TemplateReference
from spacebox.model.templates.built_in import REPLACEABLE
from spacebox.model.templates.recipe import FromTemplate, Origin, Recipe
from spacebox.store.database import Transaction


@dataclass(frozen=True)
class Pinner:
    tx: Transaction
    organization_id: str
    built_in: Collection[str]
    # The template that is being built, and the tags that it will get.
    name: str
    tags: list[str]

    def recipe(self, recipe: Recipe) -> Recipe:
        stages = [
            stage.model_copy(update={"origin": self.origin(stage.origin, stage.label)})
            for stage in recipe.stages
        ]
        origin = self.origin(recipe.origin, recipe.label)
        return recipe.model_copy(update={"origin": origin, "stages": stages})

    def origin(self, origin: Origin, label: str | None) -> Origin:
        if either := origin.from_any:
            if base := self._template_or_none(either.reference):
                return Origin(from_template=FromTemplate(base=base))
            origin = Origin(from_image=either)
        if origin.from_template:
            base = self._template(origin.from_template.base)
            return Origin(from_template=FromTemplate(base=base))
        if origin.from_image:
            try:
                references.parse(origin.from_image.reference)
            except InvalidRequestError as error:
                message = f"{label or 'origin'}: {error.message}"
                raise InvalidRequestError(message, field="recipe.origin") from None
        if origin.from_snapshot:
            snapshot = owned_snapshot(self.tx, self.organization_id, origin.from_snapshot.id)
            if snapshot.state != "ready":
                raise ConflictError(f"the snapshot is {snapshot.state}", field="recipe.origin")
        return origin

    def _template_or_none(self, text: str) -> str | None:
        """Return the key of the template that `FROM text` means, or None if it means an image."""
        wanted = TemplateReference.parse(text)
        if releases.is_reserved(text, self.built_in):
            return self._template(text)
        # A template `node` that is FROM node means the image, at its second build too.
        is_being_built = wanted.name == self.name and wanted.tag in self.tags
        if not is_being_built and (found := releases.find(self.tx, self.organization_id, text)):
            return found[1].digest
        # With a tag, `docker` is Docker Hub's image.
        return text if text in REPLACEABLE else None

    def _template(self, text: str) -> str:
        wanted = TemplateReference.parse(text)
        if not releases.is_built_in(self.tx, self.organization_id, text, self.built_in):
            return releases.resolve(self.tx, self.organization_id, text)[1].digest
        if replace(wanted, name="") != TemplateReference(""):
            message = f"{wanted.name} is built in, and has just one release: name it alone"
            raise FailedPreconditionError(message, reason="template_release_not_found")
        return wanted.name
