"""The limits of the guest's kernel."""

# MAX_ARG_STRLEN, less the final NUL.
MAX_ARGUMENT_BYTES = 131071
