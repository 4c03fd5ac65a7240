"""Network access: egress policies, the secrets that they inject, and open ports."""
