"""Finds what a reference to a template means. Each runs inside a caller's transaction."""

from collections.abc import Collection

from spacebox.model.errors import FailedPreconditionError, NotFoundError
from spacebox.model.records import Template, TemplateRelease
from spacebox.model.templates.builds import TemplateReference
from spacebox.model.templates.built_in import REPLACEABLE
from spacebox.store.database import Transaction
from spacebox.store.queries import templates


def owned_template(tx: Transaction, organization_id: str, name: str) -> Template:
    for template in templates.find(tx, organization_id=organization_id, name=name):
        return template
    raise NotFoundError(f"there is no template {name}", resource="template", field="template")


def resolve(tx: Transaction, organization_id: str, text: str) -> tuple[Template, TemplateRelease]:
    reference = TemplateReference.parse(text)
    template = owned_template(tx, organization_id, reference.name)
    if not (releases := templates.releases(tx, template.id)):
        message = f"no build of template {template.name} has succeeded"
        raise FailedPreconditionError(message, reason="template_has_no_release")
    for release in releases:
        if reference.names(release.digest, release.tags):
            return template, release
    tags = ", ".join(sorted(tag for each in releases for tag in each.tags)[:20]) or "none"
    message = f"template {template.name} has no such release; its tags are {tags}"
    raise FailedPreconditionError(message, reason="template_release_not_found")


def find(
    tx: Transaction, organization_id: str, text: str
) -> tuple[Template, TemplateRelease] | None:
    try:
        return resolve(tx, organization_id, text)
    except (NotFoundError, FailedPreconditionError):
        return None


def is_reserved(text: str, built_in: Collection[str]) -> bool:
    """Whether it names a built-in template that no organization's own can replace."""
    name = TemplateReference.parse(text).name
    return name in built_in and name not in REPLACEABLE


def is_built_in(
    tx: Transaction, organization_id: str, text: str, built_in: Collection[str]
) -> bool:
    name = TemplateReference.parse(text).name
    return name in built_in and not templates.find(tx, organization_id=organization_id, name=name)
