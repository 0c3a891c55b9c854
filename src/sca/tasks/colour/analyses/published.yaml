# Figures published by the authors of Sparse Concept Anchoring (github.com/z0u/sca2, ex-2.2.16 to
# ex-2.2.23 and their follow-ups). Each entry says how ours is read from a table: `column`, over a
# condition's rows that match `where`, and apart for each value `at` of `by`. With `against`, the direction of
# each condition's difference from that one is compared too. An entry whose table
# belongs to a section is for experiments that list it. A figure is a number, a range, a count or share of runs, or a verdict.
#
# Ours agrees if the range over our runs, widened by `tolerance`, reaches theirs. The tolerances of EEM,
# gap and landing are about half the spread between their own seeds; that of spill is the gate.
ex2.2.22:
  - measure: EEM
    table: runs
    column: eem
    tolerance: 0.03
    published: {control: 0.544, hinge: 0.512, k-mixed: 0.414}
  - measure: net EEM
    table: runs
    column: net_eem
    tolerance: 0.03
    published: {hinge: -0.032, whole-line: -0.061, no-emb-uncapped: 0.017, no-emb: -0.022, no-emb-matched: 0.010,
      no-last: 0.005, no-last-matched: 0.016, middle: 0.011, middle-matched: 0.015, cap-0.9: -0.028,
      cap-0.95: -0.033, k-mixed: -0.130}
  - measure: net spill of the seed mean
    table: criteria
    where: edit == "main"
    column: spill
    tolerance: 0.02
    published: {hinge: 0.002, whole-line: -0.006, no-emb-uncapped: 0.077, no-emb: 0.042, no-emb-matched: 0.079,
      no-last: 0.134, no-last-matched: 0.076, middle: 0.138, middle-matched: 0.179, cap-0.9: 0.000,
      cap-0.95: 0.082, k-mixed: 0.008}
  - measure: landing
    table: runs
    column: landing
    tolerance: 0.04
    published: {hinge: 0.47, whole-line: 0.45, no-emb-uncapped: 0.48, no-emb: 0.48, no-emb-matched: 0.46,
      no-last: 0.43, no-last-matched: 0.44, middle: 0.43, middle-matched: 0.43, cap-0.9: 0.40, cap-0.95: 0.41,
      k-mixed: 0.30}
  - measure: op margin by slice
    table: margins
    column: margin
    by: slice
    at: [0, 1, 2, 3, 4]
    tolerance: 0.05
    published:
      hinge: [0.03, 0.24, 0.60, 0.72, 0.70]
      whole-line: [0.03, 0.25, 0.67, 0.76, 0.74]
      no-emb-uncapped: [0.13, 0.25, 0.54, 0.77, 0.76]
      no-emb: [0.09, 0.25, 0.59, 0.75, 0.72]
      no-emb-matched: [0.10, 0.22, 0.49, 0.71, 0.70]
      no-last: [0.07, 0.24, 0.54, 0.68, 0.55]
      no-last-matched: [0.03, 0.25, 0.58, 0.71, 0.58]
      middle: [0.10, 0.25, 0.57, 0.72, 0.60]
      middle-matched: [0.10, 0.26, 0.56, 0.69, 0.56]
      cap-0.9: [0.02, 0.24, 0.64, 0.77, 0.75]
      cap-0.95: [0.04, 0.31, 0.69, 0.79, 0.78]
      k-mixed: [0.01, 0.11, 0.52, 0.68, 0.70]
  - measure: net removal by dose
    table: doses
    where: edit == "main"
    column: removal
    by: dose
    at: [0.25, 0.5, 0.75, 1]
    tolerance: 0.05
    published: {hinge: [0.17, 0.54, 0.76, 0.81]}
  - measure: the share of runs with net spill within the gate
    table: runs
    column: selective
    published: {hinge: {count: 4, of: 6}}
  - measure: the verdict on H1
    table: mixed-counts
    column: verdict
    published: {k-mixed: partial}
  - measure: the verdict on H2
    table: landing
    column: verdict
    published: {hinge: miss}
  - measure: the replicate's landing
    table: landing
    column: landing
    tolerance: 0.04
    published: {hinge: {low: 0.408, high: 0.489}}
  - measure: the replicate's TV from the target null
    table: distances
    where: seed >= 703
    column: tv
    by: state
    at: [clean, edited]
    tolerance: 0.03
    published: {hinge: [0.80, 0.43]}
  - measure: the replicate's KL
    table: distances
    where: seed >= 703
    column: kl
    by: state
    at: [clean, edited]
    tolerance: 0.2
    published: {hinge: [3.4, 0.8]}
  - measure: the replicate's r between edited and null mass
    table: distances
    where: seed >= 703 and state == "edited"
    column: r
    tolerance: 0.03
    published: {hinge: {low: 0.63, high: 0.73}}
  - measure: the replicate's unedited TV from the Bayes predictive
    table: distances
    where: seed >= 703 and state == "clean"
    column: tv_bayes
    tolerance: 0.03
    published: {hinge: 0.17}

ex2.2.18:
  - measure: the gap to the ceiling
    table: runs
    column: gap
    against: full
    tolerance: 0.015
    published: {full: {low: 0.053, high: 0.080}, no-multiply: 0.135, no-exclusion: 0.098, no-darken: 0.102,
      no-four: 0.044, no-four-ld: 0.055}
  - measure: the leak onto a look-alike
    table: leak-pairs
    column: leak
    by: op
    at: [mix, lighten, darken, difference]
    tolerance: 0.02
    published: {full: [0.05, 0.10, 0.07, 0.03]}

# At length 2, unless the condition's name says otherwise.
follow-ups:
  - measure: EEM
    table: runs
    column: eem
    tolerance: 0.03
    published: {control: 0.572, control-length-2: 0.572, control-length-1: 0.544}
  - measure: the share of runs that rose
    table: runs
    column: rose
    published: {whole-line-length-1: {share: 0.75}}
  - measure: the share of runs with net spill within the gate # for pooled, theirs is net of other axes
    table: runs
    column: selective
    published: {whole-line: {count: 1, of: 12}, whole-line-length-2: {count: 1, of: 12}, pooled: {count: 8, of: 8}}
  - measure: net removal
    table: runs
    column: removal
    tolerance: 0.05
    published: {pooled: 0.88}
  - measure: landing
    table: runs
    column: landing
    tolerance: 0.04
    published: {pooled: 0.50}
  - measure: the landing that a model with the op withheld would get
    table: yardstick
    column: yardstick
    tolerance: 0.04
    published: {pooled: 0.58}
  - measure: raw removal by LEACE, tuned per run
    table: removals
    column: removed
    tolerance: 0.05
    published: {leace: {low: 0.91, high: 0.97}}

# What those figures were trained with. It stands apart from config.yaml, which a user may edit.
recipes:
  base:
    task.levels: "6"
    task.ops: "[mix, lighten, darken, difference, hue-hsv, sat-hsv, value-hsv]"
    task.concept: difference
    task.examples: "3"
    task.op_noise: "0.3"
    task.cube_noise: "0.02"
    task.withhold: "[]"
    task.contexts: "300000"
    task.train_share: "0.9"
    task.holdout: "2000"
    model.width: "64"
    model.blocks: "4"
    model.head_width: "8"
    model.mlp_width: "256"
    model.rope_base: "10000"
    model.sharpen: "1"
    model.residual_rate: null or 0.25
    training.steps: "52800"
    training.length: "1"
    training.windows: "64"
    training.window: "96"
    training.batches: windows
    training.targets: sampled
    training.optimiser: adam
    training.rate: "0.00316"
    training.table_rate: "1"
    training.warmup: "0.025"
    training.hold: "0"
    training.rate_floor: "0.01"
    training.betas: "[0.9, 0.95]"
    training.epsilon: "1e-08"
    training.smoothing: "0"
    anchor.label_rate: "0.02"
    anchor.redraw: "true"
    anchor.matched: "false"
    anchor.pull.weight: "{0: 0, 0.1: 0.1, 0.9: 0.1, 1: 0.01}"
    anchor.pull.cap: "null"
    anchor.pull.slices: "[0, 1, 2, 3, 4]"
    anchor.pull.position_tau: "0.1"
    anchor.pull.slice_tau: inf
    anchor.pull.heat: "1"
    anchor.repel.weight: "{0: 0.25, 0.9: 0.03, 1: 0.003}"
    anchor.repel.slices: "[0, 1, 2, 3, 4]"
  ex2.2.18:
    task.ops: "[mix, screen, multiply, lighten, darken, difference, exclusion, hsvmix, hue-hsv, sat-hsv, value-hsv]"
    training.length: "2"
  follow-ups:
    training.length: 1 or 2
