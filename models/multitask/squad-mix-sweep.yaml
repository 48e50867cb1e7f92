# The two auxiliary ratios. Every trial gets the same steps, so an auxiliary batch takes the place of a SQuAD one.
extends: squad-mix.yaml
search:
  reduction: 3
  trials: 8
  scheduler: asha
  space:
    sources.wiki.ratio: {uniform: [0, 1]}
    sources.match.ratio: {uniform: [0, 1]}
