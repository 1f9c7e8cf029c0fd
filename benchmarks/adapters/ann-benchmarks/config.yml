float:
  any:
  - name: hashindex
    module: ann_benchmarks.algorithms.hashindex
    constructor: HashIndex
    docker_tag: ann-benchmarks-hashindex
    disabled: false
    base_args: ['@metric']
    run_groups:
      default:
        args: [[hnn]]
        query_args: [[0.5, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999]]
