"""The drawings. `style` gives them one look."""
