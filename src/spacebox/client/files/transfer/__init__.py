"""Uploads and downloads of files and directories."""
