"""Writes sums.txt, a small text with something to learn, so that the example needs no download."""

import random
from pathlib import Path

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]

if __name__ == "__main__":
    draw = random.Random(0)
    pairs = [(int(6 * draw.random()), int(6 * draw.random())) for _ in range(2000)]
    Path("sums.txt").write_text("".join(f"{WORDS[a]} plus {WORDS[b]} is {WORDS[a + b]}.\n" for a, b in pairs))
