"""One device's compute and memory ceilings: python -m scaling.roofline"""

from scaling.entry import main

if __name__ == "__main__":
    main("roofline")
