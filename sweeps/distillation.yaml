# Do 20x targets, or predictions of them, help? STORE is the folder that `pcmil distill` wrote.
# Each seed meets the students of that seed. For other comparisons, replace `inputs`.
base: {backbone: abmil, tissue: complete}
grid:
  inputs:
    - x # native 5x, the baseline
    # The teacher, as in Table 7: its mean, that mean sixteen times, and its sixteen vectors
    - m
    - m16
    - h
    # Predictions alone, as in Table 23
    - direct
    - residual
    - direct-random
    - residual-random
    # Predictions with and without the native vector, at one width, as in Table 24
    - x+zero
    - zero+direct
    - x+direct
    - zero+residual
    - x+residual
  seed: [0, 1, 2, 3, 4]
