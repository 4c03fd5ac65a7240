"""Templates, their releases and their tags. Nodes hold the files."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from spacebox.model.records import Template, TemplateRelease
from spacebox.model.sandbox.lifecycle import State
from spacebox.store.database import Transaction
from spacebox.store.queries import datasets, deletions
from spacebox.store.tables import sandboxes, template_releases, template_tags, templates

_TEMPLATE, _RELEASE = TypeAdapter(Template), TypeAdapter(TemplateRelease)


def insert(tx: Transaction, template: Template) -> None:
    tx.execute(templates.insert(), _TEMPLATE.dump_python(template, mode="json"))


def update(tx: Transaction, template: Template) -> None:
    row = _TEMPLATE.dump_python(template, mode="json")
    tx.execute(templates.update().filter_by(id=row.pop("id")), row)


def find(tx: Transaction, /, **equal: Any) -> list[Template]:
    rows = tx.execute(sa.select(templates).filter_by(**equal).order_by(templates.c.name))
    return [_TEMPLATE.validate_python(dict(row._mapping)) for row in rows]


def delete(tx: Transaction, template_id: str) -> None:
    for release in releases(tx, template_id):
        delete_release(tx, release)
    tx.execute(templates.delete().filter_by(id=template_id))


def releases(tx: Transaction, template_id: str) -> list[TemplateRelease]:
    """List a template's releases, newest first."""
    tags = defaultdict(list)
    for row in tx.execute(sa.select(template_tags).filter_by(template_id=template_id)):
        tags[row.digest].append(row.tag)
    query = sa.select(template_releases).filter_by(template_id=template_id)
    return [
        _RELEASE.validate_python({**row._mapping, "tags": sorted(tags[row.digest])})
        for row in tx.execute(query.order_by(template_releases.c.built_at.desc()))
    ]


def put_release(tx: Transaction, release: TemplateRelease) -> None:
    """Store a release. It keeps its existing tags, and takes `release.tags` from other releases."""
    this = {"template_id": release.template_id, "digest": release.digest}
    tx.execute(template_releases.delete().filter_by(**this))
    tx.execute(template_releases.insert(), _RELEASE.dump_python(release, exclude={"tags"}))
    untag(tx, release.template_id, release.tags)
    for tag in set(release.tags):
        tx.execute(template_tags.insert(), this | {"tag": tag})


def untag(tx: Transaction, template_id: str, tags: Iterable[str]) -> None:
    own = template_tags.delete().filter_by(template_id=template_id)
    tx.execute(own.where(template_tags.c.tag.in_(list(tags))))


def delete_release(tx: Transaction, release: TemplateRelease) -> None:
    owner = tx.execute(sa.select(templates.c.organization_id).filter_by(id=release.template_id))
    deletions.record(tx, owner.scalar_one(), release.digest, release.size_bytes)
    for table in (template_tags, template_releases):
        tx.execute(table.delete().filter_by(template_id=release.template_id, digest=release.digest))


def released_digests(tx: Transaction, /, **equal: Any) -> set[str]:
    query = sa.select(template_releases.c.digest).join(templates).filter_by(**equal)
    return set(tx.scalars(query))


def unsized_digests(tx: Transaction) -> set[str]:
    """Return the releases with no size, which revision 0008 did not store."""
    return set(tx.scalars(sa.select(template_releases.c.digest).filter_by(size_bytes=None)))


def set_size(tx: Transaction, digest: str, size_bytes: int) -> None:
    tx.execute(template_releases.update().filter_by(digest=digest).values(size_bytes=size_bytes))


def needed_digests(tx: Transaction) -> set[str]:
    """Return the release digests and dataset keys to keep, including those of pending creates."""
    creating = sa.select(sandboxes.c.release).filter_by(state=State.CREATING)
    digests = tx.scalars(sa.union(sa.select(template_releases.c.digest), creating))
    return {digest for digest in digests if digest} | datasets.needed_keys(tx)
