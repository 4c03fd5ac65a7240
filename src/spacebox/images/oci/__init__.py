"""Container images and layers, turned into a template's squashfs inside jails."""
