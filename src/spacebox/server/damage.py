"""What `doctor` says of damaged files, and what `setup` does about them."""

from collections.abc import Iterator

from spacebox.config.paths import Paths
from spacebox.host import files
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.model.templates import built_in
from spacebox.node.host_assets import AssetBuilder
from spacebox.node.integrity import scan
from spacebox.node.integrity.scan import Damage


def find(paths: Paths) -> list[Damage]:
    return scan.scan(scan.all_folders(paths))


def by_fix(found: list[Damage]) -> Iterator[tuple[str, str]]:
    """Group damage by its fix, and return each group's problem and fix."""
    for fix in dict.fromkeys(each.fix for each in found):
        yield "; ".join(str(each) for each in found if each.fix == fix), fix


def prepare_repairs(builder: AssetBuilder, *, cache_only: bool) -> list[str]:
    """Read all that can be rebuilt. Returns the on-demand templates that are damaged.

    A current image stays until the rest of set-up has built its successor. Anything else that is
    damaged is removed, and made again when it is needed.
    """
    paths, recipes = builder.paths, builder.recipes
    current = {key: name for name, key in recipes.keys.items()}
    folders = scan.rebuildable_folders(paths)
    wanted = []
    for damage in scan.scan(f for f in folders if not cache_only or f.is_relative_to(paths.cache)):
        folder = damage.folder
        builder.progress("damage", str(damage))
        if folder.parent == paths.build_cache:
            files.unlink(folder / damage.name)
        elif folder.parent.name == "images" and folder.name in current:
            wanted.append(current[folder.name])
        else:
            ArtifactCache(folder.parent).remove([folder])
    return [name for name in wanted if name in built_in.ON_DEMAND]
