# The defaults that differ under emulate.rate, where a byte takes far longer than on loopback.
sizes:
  max: 4M
