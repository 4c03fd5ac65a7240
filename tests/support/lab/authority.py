from spacebox.verify.lab.authority import Authority

__all__ = ["Authority"]
