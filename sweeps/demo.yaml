# A short sweep: slide-only training against the paper's three presets.
base: {backbone: abmil}
grid:
  alpha: [slide-only, slide-preserving, clinical, balanced]
  seed: [0, 1]
