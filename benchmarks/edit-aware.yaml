# The studies of benchmarks/edit_aware.py. `seeds` gives the first and the last.
tuning:
  seeds: [1001, 1004]
  recipe: {labels: 0.02, anchor: {pull: {cap: 0.8}}}
  arms:
    defaults: {anchor: {edit_aware: {}}}
    weight-0.02: {anchor: {edit_aware: {loss_weight: 0.02}}}
    weight-0.3: {anchor: {edit_aware: {loss_weight: 0.3}}}
    weight-1: {anchor: {edit_aware: {loss_weight: 1}}}
    late: {anchor: {edit_aware: {loss_weight: 0.25, start_fraction: 0.75}}}
    threshold-0.25: {anchor: {edit_aware: {pseudo_label_threshold: 0.25}}}
    threshold-0.75: {anchor: {edit_aware: {pseudo_label_threshold: 0.75}}}
    half-batch: {anchor: {edit_aware: {batch_fraction: 0.5, loss_weight: 0.15}}}
    withheld: {anchor: null, task: {withhold: difference}}
limits:
  seeds: &limit-seeds [3001, 3003]
  recipe: &edit-aware {labels: 0.02, anchor: {pull: {cap: 0.8}, edit_aware: {}}}
  arms:
    value-hsv: {task: {concept: value-hsv}}
    labels-0.005: {labels: 0.005}
    labels-0.002: {labels: 0.002}
low-skill:
  seeds: [2006, 2007] # two of the three with the lowest skill in the experiment `edit-aware`
  recipe: *edit-aware
  arms: {low-skill-value-hsv: {task: {concept: value-hsv}}}
two-concepts:
  seeds: *limit-seeds
  recipe: {task: {concept: [difference, lighten]}, anchor: {label_rate: 0.02, redraw: false, pull: {cap: 0.8}}}
  arms: {two-concepts: {anchor: {edit_aware: {}}}}
half-of-the-data:
  seeds: *limit-seeds
  recipe: *edit-aware
  arms: {half-of-the-data: {task: {ops: [mix, difference]}}}
wrong-labels:
  seeds: *limit-seeds
  wrong_labels: 0.1
  recipe: *edit-aware
  arms: {wrong-labels: {}}
