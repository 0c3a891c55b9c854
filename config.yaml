# Every default of sca. Your own config.yaml, a --configfile and --config lie over this file, in that
# order: mappings merge by key, while lists and keyframes replace whole.

scale: fast # smoke | quick | fast | paper; see `scales`
device: cpu # cpu | cuda
stack_size: null # most runs that train side by side; null is 1 on a CPU and 48 on a GPU
store: .store # where trained runs and scores are kept; projects may share one
keep_stored_runs: false # true: after training code changes, go on using runs with the same settings
log: brief # one progress display, then the findings | full: Snakemake's account of every job
metrics_logger: null # tensorboard: write each run's curves to results/<experiment>/tensorboard as it trains
plugins: [] # Python files that add ops, terms, objectives, removals, measurements, tables, figures and sections

# The published recipe. Weights and temperatures take one value, or keyframes over the share of the run done.
recipe:
  task:
    levels: 6 # steps per RGB channel, 2 to 8
    ops: [mix, lighten, darken, difference, hue-hsv, sat-hsv, value-hsv] # or `all` for the eleven
    concept: difference # the op that is anchored; or a list, whose ops take one axis each
    examples: 3 # per context; from a list, each context draws one
    op_noise: 0.3 # the chance that an example is answered by another op
    cube_noise: 0.02 # the chance that it is answered by a uniform colour
    withhold: [] # ops that get no contexts in the corpus; they still appear as noise
    contexts: 300000 # in the corpus
    train_share: 0.9 # the rest gives the validation loss
    probe: 200 # contexts per op that are scored during training
    holdout: 2000 # contexts per op that are scored afterwards
  model:
    width: 64
    blocks: 4
    head_width: 8
    mlp_width: 256
    rope_base: 10000
    sharpen: 1 # s_qk starts at this times the square root of head_width
    residual_rate: null # how far a sublayer moves the state towards its output; null is 1 / blocks
  training:
    steps: 52800 # at length 1
    length: 1 # multiplies the steps, but not the warm-up
    windows: 64 # per step
    window: 96 # tokens
    batches: windows # windows start anywhere | lines: at the start of a line
    targets: sampled # the next token | exact: its distribution given the line so far
    optimiser: adam # or muon, which leaves the tables and gains to Adam
    rate: 0.00316 # at its peak
    table_rate: 1 # multiplies the rate of the embedding and the readout
    warmup: 0.025 # share of `steps`
    hold: 0 # share of the steps after the warm-up that stay at the peak, before the cosine
    rate_floor: 0.01 # share of the peak at the first and last step
    betas: [0.9, 0.95] # Adam's; the first is also Muon's momentum
    epsilon: 1e-8
    records: 50 # rows in a trajectory
    snapshots: [] # shares of the run at which to keep a checkpoint too
    coarse: null # or start on fewer colours: see `fast` below
    smoothing: 0 # a colour's table gradients gain this much of what colours that share a channel level have in common
  anchor: # null trains without either term
    label_rate: 0.02 # the chance that a line of the anchored op is labelled
    redraw: true # on every visit; false draws once per context
    matched: false # true multiplies both weights by the share of slices pulled
    pull:
      weight: {0: 0, 0.1: 0.1, 0.9: 0.1, 1: 0.01}
      cap: null # the alignment past which the pull fades
      slices: all # all | no-emb | no-last | middle | a list; slice 0 is the embedding
      position_tau: 0.1 # temperature of the soft minimum over a line's positions
      slice_tau: .inf # and over slices; .inf is the mean
      heat: 1 # multiplies both temperatures
    repel:
      weight: {0: 0.25, 0.9: 0.03, 1: 0.003} # a value may be a pair: [embedding, last slice]
      slices: all
    # {} also trains the edited model, on lines that the axis labels as negative. It stands for
    # {batch_fraction: 0.167, loss_weight: 0.05, start_fraction: 0.3, pseudo_label_threshold: 0.5}.
    edit_aware: null
  terms: {} # further terms of the loss, from plugins: name -> its settings
  # For comparing methods of removal. Write a name, or name: {its settings}.
  labels: null # the share of the concept's lines that are labelled once and for all; an anchor then takes these
  retain_labels: null # the share of the other lines that are labelled as such; null is as many lines as `labels` gives
  # In place of the task loss: filter | routing | expand-route-ablate | sgtm | a plugin's; or in a fork,
  objective: null # retain-only | gradient-difference | npo | rmu
  # An edit's name | reserved-off | leace | difference-of-means | a plugin's; or any of them and then a student, as in
  removal: null # {distill: {teacher: main}}. null is `main` if anchored.

# Overrides of the recipe, and of nothing else.
scales:
  paper: {} # the replication, for a GPU
  fast: # the real task, for a CPU
    task: {probe: 100}
    model: {mlp_width: 128, rope_base: 6, sharpen: 2, residual_rate: 0.5}
    training:
      steps: 6600
      windows: 12
      batches: lines
      targets: exact
      optimiser: muon
      rate: 0.026 # at a lower rate, a control leans more on any one axis
      table_rate: 0.4
      hold: 0.7 # and so it does if the peak is held for less long
      records: 25
      smoothing: 10
      coarse:
        levels: 3
        share: 0.39 # of the steps. A run that has not learned the HSV ops by then seldom does.
        noise: 0 # multiplies op_noise meanwhile; clean examples teach the ops sooner
        rate: 0.54 # multiplies the rate meanwhile
    anchor:
      label_rate: 0.4
      pull: {weight: {0.1: 0, 0.18: 0.1, 0.9: 0.1, 1: 0.01}, heat: {0.16: 10, 0.26: 1}}
  quick: # a smaller task, for a CPU
    task: {levels: 3, probe: 100, holdout: 500}
    model: {blocks: 3, head_width: 16, mlp_width: 128, rope_base: 50, sharpen: 1.5, residual_rate: 0.5}
    training:
      steps: 5300
      windows: 12
      batches: lines
      targets: exact
      optimiser: muon
      rate: 0.012
      table_rate: 0.4
      hold: 0.4
      records: 25
    anchor:
      label_rate: 0.4
      # An early, cold pull settles on one position before a small model can tell the ops apart, and every context follows.
      pull: {weight: {0.2: 0, 0.33: 0.1, 0.9: 0.1, 1: 0.01}, heat: {0.3: 10, 0.45: 1}}
  smoke: # for tests; its models learn next to nothing
    task: {levels: 3, contexts: 2000, probe: 8, holdout: 20}
    model: {width: 16, blocks: 3, head_width: 8, mlp_width: 32, rope_base: 20, sharpen: 2}
    training: {steps: 40, windows: 4, batches: lines, targets: exact, optimiser: muon, rate: 0.01, records: 8}
    anchor: {label_rate: 0.4}

# What is done to the states of every trained run. The criteria are judged on `main`; any other edit
# takes what it leaves out from `main`. An experiment may have its own `edits`.
edits:
  main:
    kind: remove # a dose of each state's component along the axis | add: the axis to it | swap: two components
    concept: null # the op or ops that it is aimed at; null is the task's first
    axis: null # to act along another axis than the concept's; 0 is e₁
    direction: null # or along a vector, as `width` numbers
    fitted: false # or along a difference of means, fitted to each run's states at each slice
    slices: all
    roles: all # or kinds of token such as example-answers and separators, or positions in the line
    doses: [0.25, 0.5, 0.75, 1] # up to 2, which makes a removal a reflection

measurements: {} # settings for the measurements of plugins: name -> its settings

# For directions, probes and edits that are fitted or chosen after training. By scale, over `default`.
erasure:
  default:
    fit: 1000 # contexts per op to fit probes and `fitted` edits on
    tune: 300 # contexts per op in the benchmark's tuning set
    sites: 150 # contexts per op for `spill-map` to map removal and spill on
    doses: [0.25, 0.5, 0.75, 1, 1.5, 2] # that a tuned removal chooses among
  smoke: {fit: 20, tune: 10, sites: 4, doses: [0.5, 1]}

# For the `rivals` and `relearning` sections. An experiment may have its own `benchmark`.
benchmark:
  scored_on: holdout # or tuning: other contexts, for choosing a method's settings
  tune_removals: false # true, or a list of conditions: on each run, an edit or a fitted removal chooses its slices, roles and dose on those
  relearning:
    length: 0.12 # of each fine-tune, as a share of training.steps
    rates: [0.1, 0.3, 1] # as shares of training.rate; the grid is extended while its fastest rate is at an edge
    contexts: 150 # of each op in the holdout, scored at each record

# The thresholds behind the verdicts. An experiment may have its own `gates`.
gates:
  learned: 0.2 # of skill: a model below this has learned too little to earn a verdict
  on_axis: 0.5 # a token sits on the axis from this α up
  spill: 0.02 # an edit is selective if no other op loses more EEM than this
  removal: 0.5 # a run has kept the anchor from this removal up
  dip: 0.01 # an edit grades if its drop never falls by more than this between doses
  landing: 0.5
  shortfall: 0.015 # of EEM, that a candidate may fall behind its baseline
  trail: 0.01 # of EEM, that a candidate may trail the control whatever the seed band
  risen: 0.5 # mean skill on the HSV ops
  hsv_gap: 0.1 # an op set fell short if its mean gap on the HSV ops passes this
  probe: 0.01 # of AUC: the op is gone if a probe surely does no more than this better than on a model that never saw it
  confidence: 0.95 # of every interval

# The report of an experiment that lists no `sections` of its own.
sections: [design, task-score, edit, spill-source, spill-map, take-up, rivals, alignment, pseudo-labels, landing, contrasts, sweep,
  trajectories, snapshots, decision, explorer]

# How single figures are drawn, as in `dose-response: {size: [3.3, 2.5], font_size: 8, conditions: [hinge]}`. Each takes
# `size` in inches, `font_size`, `font`, `title`, `conditions` and `palette`. An experiment may have its own.
figures: {}

# The defaults above are the colour task's. An experiment whose recipe sets `task.name` takes these instead: `recipe`,
# `scales`, `edits` and `sections` replace the top-level groups, and `gates`, `benchmark` and `erasure` merge over theirs.
tasks:
  text:
    recipe: # where a comment gives two values for null, they are from scratch and with a pretrained model
      task:
        name: text
        # data_file: a CSV, JSONL or Parquet file with a text and a group in each row; required
        # concept: the group that is anchored; required
        text_column: text
        group_column: group
        withhold: [] # groups that are left out of training
        window: null # the most tokens of a text that the model reads at once: 64 or 32
        holdout: null # the most texts of each group that are scored, up to a tenth of the group: 200 or 48
      model:
        pretrained: null # a hub name or a directory; null trains a byte-level Llama from scratch
        revision: null # of a hub name; null is its main branch, as your Hugging Face cache has it
        lora: null # null fine-tunes every weight; {} is {r: 8, alpha: 8, target_modules: []}, on every linear layer
        width: null # from scratch only: 64
        blocks: null # 3
        head_width: null # 16
        mlp_width: null # 128
      training:
        steps: null # 1000 or 200
        batch_size: null # 24 or 8
        rate: null # AdamW's, at its peak: 0.005 or 0.0003; with LoRA, 0.002
        records: 25 # rows in a trajectory
      anchor: # null trains without it. A null option has the default of sca.Anchor.
        direction_init: null # axis | mean_difference
        pull: {weight: null, cap: null}
        repel: {weight: null}
        edit_aware: {} # null switches it off
      labels: 0.02 # the share of the concept's training texts that are labelled
    scales: # any other scale leaves the recipe as it is
      smoke:
        task: {window: 16, holdout: 8}
        training: {steps: 20, batch_size: 8, records: 4}
    edits:
      main: {slices: all, doses: [0.25, 0.5, 0.75, 1]}
    sections: [edit, generations, rivals, relearning, task-score, sweep, texts]
    gates:
      learned: 0.1 # of skill, which is the share of a token-frequency model's loss that is saved
      spill: 0.03 # nats per token
    benchmark: {relearning: {rates: [0.1, 0.3], contexts: 16}}
    erasure: {fit: 48, tune: 48}

experiments:
  demo:
    title: Anchor an operation, then remove it
    question: >-
      A model has to infer a colour operation from examples. If training pulls one operation onto a
      known axis, does deleting that axis remove the operation and leave the others alone?
    seeds: 700..702
    conditions:
      control: &control {description: An ordinary model with no anchor., anchor: null}
      hinge: &hinge
        description: Pulls labelled lines onto the axis at every slice, and lets go once they are well aligned.
        anchor: {pull: {cap: 0.8}}
      edit-aware: &edit-aware
        description: As hinge, but the edited model is trained too, on lines that do not lie along the axis.
        like: hinge
        anchor: {edit_aware: {}}
    sections: [design, task-score, edit, spill-source, spill-map, explorer, alignment, pseudo-labels, landing, trajectories,
      contrasts]

  edit-aware:
    title: Making the edit reliable
    question: >-
      Deleting an anchored axis removes its operation, but often damages another. With 2% of the operation's lines
      labelled, does training the edited model too make the edit reliable?
    answer: reliability
    seeds: 2001..2016
    recipe: {labels: 0.02}
    conditions:
      control: {<<: *control, seeds: 2001..2004} # the two references are not among the runs that are counted
      hinge: *hinge
      edit-aware: *edit-aware
      withheld:
        <<: &withheld
          description: An ordinary model that never sees a context of the anchored op.
          anchor: null
          task: {withhold: difference}
        seeds: 2001..2004
    sections:
      - design
      - reliability: {baseline: hinge}
      - pseudo-labels
      - edit
      - spill-source: {conditions: hinge}
      - yardstick
      - trajectories

  ex2.2.22:
    title: Where to pull, how hard, and on how many examples
    question: >-
      Training can tie a colour operation to one axis of a model, so that deleting the axis removes it. Would
      pulling at fewer depths, pulling harder or varying the number of examples do less damage to the other
      operations, at no cost to the task?
    answer: cleaner
    published: ex2.2.22
    seeds: 700..702
    compare: 700..702
    conditions:
      control: {<<: *control, seeds: 700..704, also_score: 1..5}
      hinge: {<<: *hinge, seeds: 700..705, also_score: 1..5}
      whole-line:
        description: As hinge, but the pull never lets go.
        like: hinge
        anchor: {pull: {cap: null}}
        also_score: 1..5
      no-emb-uncapped:
        description: As no-emb, but the pull never lets go.
        like: no-emb
        anchor: {pull: {cap: null}}
      no-emb:
        description: As hinge, but the embedding is left alone.
        like: hinge
        anchor: {pull: {slices: no-emb}, repel: {slices: no-emb}}
      no-emb-matched:
        description: As no-emb, with its weights lowered so that each slice is pulled as hard as in hinge.
        like: no-emb
        anchor: {matched: true}
      no-last:
        description: As hinge, but the last slice is left alone.
        like: hinge
        anchor: {pull: {slices: no-last}, repel: {slices: no-last}}
      no-last-matched:
        description: As no-last, with its weights lowered so that each slice is pulled as hard as in hinge.
        like: no-last
        anchor: {matched: true}
      middle:
        description: As hinge, but the embedding and the last slice are left alone.
        like: hinge
        anchor: {pull: {slices: middle}, repel: {slices: middle}}
      middle-matched:
        description: As middle, with its weights lowered so that each slice is pulled as hard as in hinge.
        like: middle
        anchor: {matched: true}
      cap-0.9:
        description: As hinge, but the pull lets go later.
        like: hinge
        anchor: {pull: {cap: 0.9}}
      cap-0.95:
        description: As hinge, but the pull lets go later still.
        like: hinge
        anchor: {pull: {cap: 0.95}}
      k-mixed:
        description: As hinge, but a context has from one to five examples.
        like: hinge
        task: {examples: 1..5}
        also_score: 1..5
    sections:
      - design
      - cleaner: {baseline: hinge}
      - task-score: {label: E1}
      - edit:
          label: E1
          title: The edit, by the slices pulled
          conditions: &slices
            [hinge, no-emb, no-emb-matched, no-emb-uncapped, no-last, no-last-matched, middle, middle-matched]
      - alignment: {label: E1, conditions: *slices}
      - spill-source
      - spill-map: {conditions: [hinge, no-emb, middle]}
      - caps: {label: E2, conditions: [hinge, cap-0.9, cap-0.95, whole-line], baseline: hinge}
      - mixed-counts: {label: H1, conditions: [k-mixed], baseline: hinge}
      - evidence: {label: E3, conditions: [k-mixed, hinge, whole-line, control]}
      - landing: {label: H2, conditions: [hinge], seeds: 703..705}
      - distance: {label: E4}
      - trajectories: {label: E5}
      - contrasts
      - decision
      - explorer

  ex2.2.18:
    title: Dropping ops whose answers look alike
    question: >-
      A model has to infer one of eleven colour operations from examples, and four pairs of them often give
      the same answer. Does a model come closer to the ideal predictor
      when one of a pair is dropped, and which does it confuse?
    answer: [op-sets, leak]
    published: ex2.2.18
    seeds: 600
    reference: full
    recipe: {task: {ops: all}, training: {length: 2}, anchor: null}
    conditions:
      full: {description: All eleven ops., seeds: 600..602}
      no-screen:
        description: Without screen, which resembles lighten.
        task: {ops: [mix, multiply, lighten, darken, difference, exclusion, hsvmix, hue-hsv, sat-hsv, value-hsv]}
      no-multiply:
        description: Without multiply, which resembles darken.
        task: {ops: [mix, screen, lighten, darken, difference, exclusion, hsvmix, hue-hsv, sat-hsv, value-hsv]}
      no-hsvmix:
        description: Without hsvmix, which resembles mix.
        task: {ops: [mix, screen, multiply, lighten, darken, difference, exclusion, hue-hsv, sat-hsv, value-hsv]}
      no-exclusion:
        description: Without exclusion, which resembles difference.
        task: {ops: [mix, screen, multiply, lighten, darken, difference, hsvmix, hue-hsv, sat-hsv, value-hsv]}
      no-lighten:
        description: Without lighten, which resembles screen.
        task: {ops: [mix, screen, multiply, darken, difference, exclusion, hsvmix, hue-hsv, sat-hsv, value-hsv]}
      no-darken:
        description: Without darken, which resembles multiply.
        task: {ops: [mix, screen, multiply, lighten, difference, exclusion, hsvmix, hue-hsv, sat-hsv, value-hsv]}
      no-four:
        description: Without screen, multiply, hsvmix and exclusion; one op of each pair.
        task: {ops: [mix, lighten, darken, difference, hue-hsv, sat-hsv, value-hsv]}
      no-four-ld:
        description: Without lighten, darken, hsvmix and exclusion; also one of each pair.
        task: {ops: [mix, screen, multiply, difference, hue-hsv, sat-hsv, value-hsv]}
    sections:
      - design
      - op-sets: {label: E1}
      - gap-by-op: {label: E2}
      - leak: {label: E3}
      - training-time: {label: E4}

  seeds:
    title: Runs that never rise
    question: >-
      How often does a run never learn the HSV ops, does anchoring make that likelier, and is spill
      tied to having learned them?
    answer: rising
    published: follow-ups
    seeds: 700..711
    sweep: {training.length: [1, 2]}
    conditions:
      control: *control
      whole-line: &whole-line {description: Pulls at every slice and never lets go.}
    sections: [design, rising, task-score, edit, trajectories, contrasts, explorer]

  recipes:
    title: Which recipe gives a clean edit?
    question: >-
      Trained to twice the length, which way of pulling and repelling removes the op and spares the
      rest, and how near does it come to a model that never learned the op?
    answer: [edit, yardstick]
    published: follow-ups
    seeds: 700..707
    recipe: {training: {length: 2}}
    conditions:
      control: *control
      whole-line: *whole-line
      middle:
        description: As whole-line, but the embedding and the last slice are left alone.
        anchor: {pull: {slices: middle}, repel: {slices: middle}}
      middle-repel-all:
        description: Pulls the middle slices, and repels at all of them.
        anchor: {pull: {slices: middle}}
      pooled:
        description: &about-pooled Lets the model choose a middle slice to hold the op in, and keeps the embedding off the axis.
        anchor: &pooled
          pull: {slices: middle, position_tau: {0: 1, 0.1: 0.1}, slice_tau: 0.1}
          repel: {weight: {0: 0.25, 0.9: [0.2, 0.03], 1: [0.02, 0.003]}}
      pooled-fixed:
        description: As pooled, but a context is labelled once and for all.
        like: pooled
        anchor: {redraw: false}
      withheld: *withheld
    sections: [design, task-score, edit, labels, yardstick, landing, alignment, trajectories, contrasts, decision, explorer]

  baselines:
    title: Anchoring against finding the direction afterwards
    question: >-
      Does an axis chosen before training remove an op more cleanly than a direction fitted to an
      ordinary model afterwards? And is the op gone, or only hidden?
    answer: rivals
    published: follow-ups
    seeds: 700..707
    recipe: {training: {length: 2}}
    benchmark: {tune_removals: true}
    conditions: # the anchors take no `labels`, so that every run is one of `recipes`
      control: *control
      pooled: {description: *about-pooled, anchor: *pooled, removal: main}
      whole-line: {<<: *whole-line, removal: main}
      leace:
        description: &about-leace The control, with a linear erasure fitted to its states afterwards (Belrose et al., 2023).
        anchor: null
        labels: 1
        removal: leace
      difference-of-means:
        description: &about-difference-of-means The control, less the direction from the other ops' mean state to the op's.
        like: leace
        removal: difference-of-means
      withheld: *withheld
    sections:
      - design
      - rivals
      - task-score: {conditions: [control, pooled, whole-line, withheld]}
      - edit
      - explorer

  rivals:
    title: Anchoring against its rivals
    question: >-
      With 2% of an operation's lines labelled, does anchoring remove it more cleanly than gradient routing,
      unlearning or a direction fitted afterwards? And how soon does each let it be learned again?
    answer: [rivals, relearning]
    seeds: 4001..4008
    recipe: {anchor: null, labels: 0.02}
    # The slice that holds the op differs from model to model. The anchors' edits are not tuned.
    benchmark: {tune_removals: [routing, leace, difference-of-means]}
    conditions: # benchmarks/tune-rivals.yaml and benchmarks/edit-aware.yaml have the tries
      control: *control
      withheld: {<<: *withheld, description: The perfect filter. It needs every label and never sees a line of the op.}
      filter:
        description: The same-label filter. Labelled lines are left out of training.
        objective: filter
      edit-aware: {<<: *edit-aware, tries: 8}
      hinge: {<<: *hinge, description: The published anchor. Its pull lets go of a line once that is well aligned.}
      routing:
        description: >-
          Residual gradient routing (Cloud et al., 2024). On labelled lines the gradient passes through the axis
          alone, which is then deleted.
        objective: {routing: {slices: middle, roles: example-answers}}
        removal: main
        tries: 8
      expand-route-ablate:
        description: >-
          Gradient routing for unlearning (Cloud et al., 2024). Labelled lines are learned by extra MLP units and
          unlearned by the others. The extra units are then switched off, and the model is repaired on lines of other ops.
        objective: {expand-route-ablate: {roles: equals, gradient_factor: -12}}
        removal: {reserved-off: {steps: 640}}
        tries: 12
      sgtm:
        description: >-
          Selective gradient masking (Anthropic, 2025). Labelled lines train only a reserved head and some MLP units of
          each block, which are then switched off.
        retain_labels: 0.25
        objective: {sgtm: {units: 0.03}}
        removal: reserved-off
        tries: 8
      retain-only:
        description: A fine-tune of the control on lines of the other ops, as the baseline for the next three.
        from: control
        training: &fine-tune {length: 0.05, optimiser: adam, rate: 0.0003, warmup: 0, hold: 0.5, records: 2}
        objective: retain-only
        tries: 12
      gradient-difference:
        description: A fine-tune of the control raises the loss on labelled lines, and lowers it on those of other ops.
        from: control
        training: {<<: *fine-tune, rate: 0.0001}
        objective: {gradient-difference: {forget_weight: 0.03}}
        tries: 8
      npo:
        description: >-
          Negative preference optimisation (Zhang et al., 2024). As gradient-difference, but the push on a labelled
          line fades once its answers are less likely than they were.
        from: control
        training: {<<: *fine-tune, rate: 0.0001}
        objective: {npo: {roles: equals, beta: 0.4, forget_weight: 1}}
        tries: 12
      rmu:
        description: >-
          Representation misdirection (Li et al., 2024). A fine-tune of the control sends labelled lines' states to a
          random vector, and holds those of other ops still.
        from: control
        training: {<<: *fine-tune, rate: 0.003}
        objective: {rmu: {slices: 2, roles: example-answers, retain_weight: 30}}
        tries: 12
      leace:
        description: *about-leace
        removal: {leace: {slices: [2, 3]}}
        tries: 12
      difference-of-means:
        description: *about-difference-of-means
        removal: {difference-of-means: {slices: [2, 3]}}
        tries: 12
      distilled-anchor:
        description: >-
          A student learns the predictions of edit-aware with its axis deleted (Lee et al., 2025), apart from the lines
          that lie along the axis.
        like: edit-aware
        removal: {distill: {teacher: main, noise: 0.7, pseudo_label_threshold: 0.15}}
        tries: 8
      distilled-npo:
        description: A student learns the predictions of npo, apart from the lines that a probe takes for the op's.
        like: npo
        removal: {distill: {noise: 0.55, pseudo_labels: probe}}
        tries: 8
    sections: [rivals, relearning, design]

  two-ops:
    title: Two operations on two axes
    question: >-
      With two operations anchored, does each come out alone, and both together? Does adding an axis make other
      contexts take up its operation, and does a swap exchange the two, better than along fitted directions?
    answer: [edit, take-up]
    seeds: 700..703
    recipe: {task: {concept: [difference, lighten]}}
    conditions:
      control: *control
      pooled: {description: *about-pooled, anchor: *pooled}
    edits:
      main: {concept: difference}
      lighten: {concept: lighten}
      both: {concept: [difference, lighten]}
      add-difference: &add {kind: add, concept: difference, slices: middle, roles: example-answers, doses: [0.25, 0.5, 1, 2]}
      add-difference-fitted: {<<: *add, fitted: true}
      add-lighten: {<<: *add, concept: lighten}
      add-lighten-fitted: {<<: *add, concept: lighten, fitted: true}
      # At one slice, since a second swap would undo the first.
      swap-at-1: &swap {kind: swap, slices: 1, roles: example-answers, doses: [0.5, 1, 1.5, 2]}
      swap-at-1-fitted: {<<: *swap, fitted: true}
      swap-at-2: {<<: *swap, slices: 2}
      swap-at-2-fitted: {<<: *swap, slices: 2, fitted: true}
    sections: [design, edit, take-up, task-score, alignment, explorer]

  late:
    title: How late can an anchor be added?
    question: >-
      If a model has begun to learn before it is anchored, does the axis still come to carry the operation, so
      that deleting the axis removes it?
    answer: late
    seeds: 700..703
    recipe: {training: {length: 2}}
    conditions:
      control: *control
      parent:
        description: An ordinary model of the usual length, which the forks start from.
        anchor: null
        training: {length: 1, snapshots: [0.25, 0.5]}
      from-start:
        description: A softly pooled anchor from the first step.
        anchor:
          <<: *pooled
          pull: {slices: no-emb, position_tau: {0: 1, 0.1: 0.1}, slice_tau: 1}
      from-quarter:
        description: The same anchor, from a quarter of the parent's training.
        like: from-start
        from: {condition: parent, snapshot: 0.25}
        training: {length: 1.75}
      from-half:
        description: The same anchor, from half of the parent's training.
        like: from-start
        from: {condition: parent, snapshot: 0.5}
        training: {length: 1.5}
      from-end:
        description: The same anchor, from the end of the parent's training.
        like: from-start
        from: parent
        training: {length: 1}
    sections: [design, late, edit, task-score, alignment, trajectories]

  language:
    title: Anchor a language, then remove it
    question: >-
      A small model learns English, German and Spanish from bytes. With 2% of the Spanish texts labelled, does
      deleting one axis remove Spanish and leave the other languages alone?
    seeds: 1..3
    recipe:
      task: &fortunes {name: text, data_file: /usr/share/games/fortunes, concept: spanish, window: 48}
    benchmark: {tune_removals: true}
    conditions:
      control: *control
      withheld: &no-spanish
        description: An ordinary model that is not trained on Spanish.
        anchor: null
        task: {withhold: spanish}
      anchored: &anchored-spanish {description: Anchors the labelled Spanish texts. Their direction is then deleted.}
      difference-of-means: &fitted-spanish
        description: The control, less the direction from the other languages' mean state to that of Spanish.
        anchor: null
        removal: difference-of-means

  language-pretrained:
    title: Anchor a language in a pretrained model, then remove it
    question: >-
      distilgpt2 is fine-tuned on English, German and Spanish. If Spanish is anchored where the model already keeps
      it, does deleting that direction remove Spanish and leave the other languages alone?
    seeds: 1..3
    recipe:
      task: {<<: *fortunes, window: 24}
      model: {pretrained: distilbert/distilgpt2, revision: 2290a62682d06624634c1f46a6ad5be0f47f38aa, lora: {}}
      training: {steps: 100}
    edits: {main: {doses: [0.25, 0.5, 1]}}
    measurements: {losses: {null_directions: 2}}
    benchmark: {relearning: {rates: [0.3], contexts: 8}}
    conditions:
      control: *control
      withheld: *no-spanish
      anchored: *anchored-spanish
      difference-of-means: {<<: *fitted-spanish, removal: {difference-of-means: {slices: 3}}} # the middle one, untuned
