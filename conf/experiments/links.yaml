# Every pair among the most ranks that are there.
program: links
study:
  repeats: 1
