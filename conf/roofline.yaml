roofline:
  parts: [matmul, memory, fusion, ladder]
  sizes: null
  seconds: 0.1
