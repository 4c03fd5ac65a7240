"""A sandbox's writable disk."""

from pathlib import Path

from spacebox.host import files, programs
from spacebox.model.sandbox.spec import MIB


def format_disk(path: Path, size_mib: int) -> None:
    """An empty ext4 with as few blocks written as can be: each restore copies them."""
    files.create_sparse(path, size_mib * MIB)
    # Spelt out, because the host's mke2fs.conf may ask for more than the guest's kernel knows.
    features = "none,has_journal,extent,huge_file,flex_bg,uninit_bg,dir_nlink,extra_isize"
    features += ",sparse_super,sparse_super2,large_file,filetype,dir_index,ext_attr"
    extended = "lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,nodiscard,root_owner=0:0"
    programs.run(
        "mke2fs", "-qF", "-b4096", "-I256", "-i16384", "-m1", "-O", features, "-E", extended, path
    )
