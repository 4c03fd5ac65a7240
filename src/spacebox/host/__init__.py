"""Access to the Linux host: files, processes, disk space, isolation and setup."""
