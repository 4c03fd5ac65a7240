"""Templates, their releases and their builds."""
