# Find the mix instead of listing mixes. Raise the budget and run it again to search further.
base: {backbone: abmil}
search:
  # objective: specificity_at_98 # or regional or pareto; by default, the task's first metric
  budget: 20 # trials, many of which are stopped early
  bounds: {slide: [0, 100], 4mm: [0, 100], 2mm: [0, 100], 1mm: [0, 100]} # percent of slides
  # settings: {lr: {min: 3e-5, max: 1e-3}, backbone: [abmil, clam]}
  finalists: 3
  confirm_seeds: 3
