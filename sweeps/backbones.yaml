# Table 2 of the PC-MIL paper: eight slide-only baselines, and ABMIL under three mixes.
# To train every backbone under other mixes too, add alpha=slide-only,balanced to the command.
base: {backbone: abmil, alpha: slide-only}
trials:
  - {name: ABMIL (pre), backbone: abmil-feather}
  - {name: TransMIL, backbone: transmil}
  - {name: DSMIL, backbone: dsmil}
  - {name: WiKG, backbone: wikg}
  - {name: RRT, backbone: rrt-nystrom} # as MIL-Lab runs it; `rrt` is the published model
  - {name: Transformer, backbone: transformer}
  - {name: ILRA, backbone: ilra}
  - {name: ABMIL}
  - {name: PC-MIL (Slide-Preserving), alpha: slide-preserving}
  - {name: PC-MIL (Clinical), alpha: clinical}
  - {name: PC-MIL (Balanced), alpha: balanced}
grid:
  seed: [0, 1, 2]
