roofline:
  seconds: 30
