tune:
  seconds: 600
