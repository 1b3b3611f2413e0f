"""Result types, their storage and their arithmetic."""
