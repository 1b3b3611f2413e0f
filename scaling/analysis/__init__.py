"""Records in, conclusions out."""
