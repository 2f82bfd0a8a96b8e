# yaml-language-server: $schema=catalog.schema.json
# The root of our catalog; docs/catalog.md describes the format. A library's files are read only
# when one of its targets is selected.
schema: 1

# As in Composable Kernel's generate.py.
default: {targets: [gfx942], apis: [fwd]}

libraries:
  attention:
    targets: {
      cpu: {}, sm75: {}, sm80: {}, sm86: {}, sm87: {}, sm88: {}, sm89: {}, sm90: {},
      sm100: {}, sm103: {}, sm110: {}, sm120: {}, sm121: {}, generic: {},
    }
    # Families are tried in this order, so the portable kernels come last.
    include:
      - templates/attention.yaml
      - templates/cpu/*.yaml
      - templates/cuda/library*.yaml
      - templates/cuda/short.yaml
      - templates/cuda/sm90*.yaml
      - templates/cuda/serving*.yaml
      - templates/cuda/portable*.yaml
      - templates/cuda/candidates.yaml
    former_families: templates/cuda/former_families.yaml
    optdim: hdim
    receipts:
      all: {number: 0, help: Every instance.}

  ck:
    targets: {gfx90a: {}, gfx942: {}, gfx950: {}}
    include: [templates/hip/*.yaml]
