# Table 1 of the PC-MIL paper. α is the percent of training slides at slide/4mm/2mm/1mm.
base: {backbone: abmil}
grid:
  alpha:
    - 100/0/0/0
    - 90/10/0/0 # the preset `slide-preserving`
    - 90/6/4/0
    - 90/6/2/2
    - 80/20/0/0
    - 80/12/8/0
    - 80/12/4/4 # the preset `clinical`
    - 70/30/0/0
    - 70/18/12/0
    - 70/18/6/6
    - 60/40/0/0
    - 60/24/16/0
    - 60/24/8/8 # the preset `balanced`
  seed: [0, 1, 2]
