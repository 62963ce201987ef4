"""What can only be known by a model family's name. No other file names one."""


def step_option(name: str, step: int) -> dict[str, str | int]:
    """How to ask TransformerLens for a training step. Given Pythia's by number, 3.9 sends the Hub an empty token."""
    return {"revision": f"step{step}"} if "pythia" in name.lower() else {"checkpoint_value": step}
