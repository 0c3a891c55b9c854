# How often does a scale's recipe work? None of these seeds was used in choosing one.
experiments:
  check:
    title: The recipe on sixteen unseen seeds
    question: How often does a control learn the task, and how often does the edit remove the op from a hinge run?
    published: ex2.2.22
    seeds: 921..936
    conditions:
      control: {description: An ordinary model with no anchor., anchor: null}
      hinge: {description: The pull lets go once a state is well aligned., anchor: {pull: {cap: 0.8}}}
    sections: [design, task-score, edit, rising, alignment, landing, trajectories]
