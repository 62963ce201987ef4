"""The paper's claims, each with a bar to clear and a control that must not clear it. docs/paper.md has the reasons."""
