"""Plans a set of runs, starts them through a launcher and resumes them."""
