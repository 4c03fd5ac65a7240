"""Runs the runtime contract on KVM: directly where KVM works, else inside an emulated host."""
