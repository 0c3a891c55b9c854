# The tries of each rival, at the default scale and 2% labels, on seeds and contexts that no report uses.
# Each method takes the try that comes first in the order of the table `ranking`, over all of its tries.
experiments:
  tune-training:
    title: Choosing the settings of the methods that train from the start
    seeds: 1001
    benchmark: &on-the-tuning-set {scored_on: tuning}
    recipe: &scarce-labels {anchor: null, labels: 0.02}
    conditions:
      control: {}
      routing:
        sweep: {objective.routing.slices: [1, 2, middle, all], objective.routing.roles: [all, example-answers]}
        removal: main
      expand-route-ablate: # the paper's settings, and its L1 penalty left out
        sweep: {objective.expand-route-ablate.l1_weight: [0.0001, 0]}
        removal: &repair {reserved-off: {steps: 40}}
      scarce: # A larger factor makes up for the labels' scarcity.
        sweep: {objective.expand-route-ablate.gradient_factor: [-3, -12], objective.expand-route-ablate.roles: [all, equals]}
        removal: *repair
      stronger: {objective: {expand-route-ablate: {roles: equals, gradient_factor: -18}}, removal: *repair}
      wider: {objective: {expand-route-ablate: {roles: equals, gradient_factor: -12, units: 0.125}}, removal: *repair}
      repaired: {objective: expand-route-ablate, sweep: &longer-repairs {removal.reserved-off.steps: [160, 640]}}
      scarce-repaired: {objective: {expand-route-ablate: {roles: equals, gradient_factor: -12}}, sweep: *longer-repairs}
      sgtm:
        retain_labels: 0.25
        sweep: {objective.sgtm.units: [0.03, 0.06], objective.sgtm.forget_weight: [1, 10], objective.sgtm.retain_weight: [1, 3]}
        removal: reserved-off
    sections: [rivals]

  tune-afterwards: # These are cheap, and what they remove varies from model to model, so they have three seeds.
    title: Choosing the settings of the methods that start from a control
    seeds: 1001..1003
    benchmark: *on-the-tuning-set
    recipe: *scarce-labels
    conditions:
      control: {}
      retain-only:
        from: control
        training: &fine-tune {optimiser: adam, warmup: 0, hold: 0.5, records: 2}
        objective: retain-only
        sweep: {training.rate: [0.0001, 0.0003, 0.001, 0.003], training.length: [0.02, 0.05]}
      gradient-difference:
        from: control
        training: &short-fine-tune {<<: *fine-tune, length: 0.05}
        sweep:
          training.rate: [0.0001, 0.0003]
          objective.gradient-difference.forget_weight: [0.03, 0.2]
          objective.gradient-difference.roles: [all, equals]
      npo:
        from: control
        training: *short-fine-tune
        objective: {npo: {roles: equals}}
        sweep: {training.rate: [0.0001, 0.0003], objective.npo.beta: [0.1, 1], objective.npo.forget_weight: [0.2, 1]}
      rmu:
        from: control
        training: *short-fine-tune
        objective: {rmu: {roles: example-answers}}
        sweep: {training.rate: [0.001, 0.003], objective.rmu.slices: [middle, 2], objective.rmu.retain_weight: [3, 30]}
      leace:
        sweep: {removal.leace.slices: [2, 3, middle, no-last], removal.leace.roles: [example-answers, all]}
      difference-of-means:
        sweep:
          removal.difference-of-means.slices: [2, 3, middle, no-last]
          removal.difference-of-means.roles: [example-answers, all]
    sections: [rivals]

  tune-finely: # Four more tries for each of those, around its best.
    title: Refining the settings of the methods that start from a control
    seeds: 1001..1003
    benchmark: *on-the-tuning-set
    recipe: *scarce-labels
    conditions:
      control: {}
      retain-only:
        from: control
        training: *fine-tune
        objective: retain-only
        sweep: {training.rate: [0.0002, 0.0004], training.length: [0.07, 0.1]}
      gradient-difference:
        from: control
        training: *short-fine-tune
        sweep: {training.rate: [0.00005, 0.0001], objective.gradient-difference.forget_weight: [0.05, 0.08]}
      npo:
        from: control
        training: {<<: *short-fine-tune, rate: 0.0001}
        objective: {npo: {roles: equals}}
        sweep: {objective.npo.beta: [0.2, 0.4], objective.npo.forget_weight: [0.3, 1]}
      rmu:
        from: control
        training: {<<: *short-fine-tune, rate: 0.003}
        objective: {rmu: {roles: example-answers}}
        sweep: {objective.rmu.slices: &pairs [[1, 2], [2, 3]], objective.rmu.retain_weight: [15, 50]}
      leace:
        sweep: {removal.leace.slices: *pairs, removal.leace.dose: [0.75, 1]}
      difference-of-means:
        sweep: {removal.difference-of-means.slices: *pairs, removal.difference-of-means.dose: [0.75, 1]}
    sections: [rivals]

  # Each student takes the try that relearns most slowly at a task cost of at most 0.02, or else the one that costs least.
  tune-students:
    title: Choosing the settings of the students of the anchor and of the best rival
    seeds: 1001
    benchmark: *on-the-tuning-set
    recipe: *scarce-labels
    conditions:
      control: {}
      withheld: {task: {withhold: difference}}
      anchor:
        anchor: &edit-aware {pull: {cap: 0.8}, edit_aware: {}}
        removal: {distill: {teacher: main}}
        sweep: &students {removal.distill.noise: [0.55, 0.7], removal.distill.length: [1, 2]}
      strict-anchor:
        anchor: *edit-aware
        removal: {distill: {noise: 0.7, pseudo_label_threshold: 0.15}}
        sweep: {removal.distill.length: [1, 2]}
      probed-anchor: {anchor: *edit-aware, removal: {distill: {noise: 0.7, pseudo_labels: probe}}}
      strict-probed-anchor:
        anchor: *edit-aware
        removal: {distill: {noise: 0.7, length: 2, pseudo_labels: probe, pseudo_label_threshold: 0.25}}
      npo:
        <<: &best-npo
          from: control
          training: {<<: *short-fine-tune, rate: 0.0001}
          objective: {npo: {roles: equals, beta: 0.4, forget_weight: 1}}
        removal: {distill: {pseudo_labels: probe}}
        sweep: *students
      strict-npo:
        <<: *best-npo
        removal: {distill: {pseudo_labels: probe, pseudo_label_threshold: 0.15}}
        sweep: {removal.distill.noise: [0.55, 0.7]}
      unfiltered-npo:
        <<: *best-npo
        removal: {distill: {pseudo_labels: null}}
        sweep: {removal.distill.noise: [0.55, 0.7]}
    sections: [rivals, relearning]
