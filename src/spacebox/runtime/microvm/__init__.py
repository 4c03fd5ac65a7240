"""The Firecracker and QEMU drivers, and what they share."""
