float:
  any:
  - name: hashindex
    module: vibe.algorithms.hashindex
    constructor: HashIndex
    singularity_image: hashindex
    disabled: false
    ood: true
    base_args: ['@metric']
    run_groups:
      default:
        args:
          hasher: [hnn]
        query_args:
          recall: [0.5, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999]
