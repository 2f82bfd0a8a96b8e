# The mma.sync kernels for training: every CUDA target has them, but sm90 only those for the calls
# that its wgmma kernels leave. Packing, windows and GQA are decided at run time, and so are
# softcap, bias, ALiBi and dropout in the instances with `extras`.
#
# A tile is `bm` queries by `bn` keys. The first row whose head dims hold a call's serves it.
# `resident` blocks are meant to share a multiprocessor, which limits each one's registers.
schema: 1

x-variants: &variants
  - for: {dtype: gpu_dtypes, extras: [false, true]}
  - ensure: arch >= 80 or dtype == 'fp16'
  - let:
      budget: min(small_smem_limit, smem_limit) if small_tiles else smem_limit
      small: budget < medium_smem_limit

x-left-by-wgmma: &left-by-wgmma
  where: >-
    target != 'sm90' or force_fallback or (api == 'bwd' and hdim > 256)
    or ((api == 'bwd' or hdim > 256) and (extras or has_mods))

# Shared memory holds rows in panels of 64 two-byte columns.
x-row-bytes: &row-bytes
  let:
    qk_bytes: 128 * ceil_div(hdim, 64)
    v_bytes: 128 * ceil_div(hdim_v, 64)

# A second buffer for the tiles that stream past, where every resident block has room for one. Each
# block costs 1 KB more than it asks for.
x-stages: &stages
  let:
    stages: 2 if resident * (fixed_bytes + 2 * stage_bytes + 1024) <= budget + 1024 else 1
    smem: 1024 * ceil_div(fixed_bytes + stages * stage_bytes, 1024)

# Rows that a user adds for every target need not fit in Turing's 64 KB.
x-fits: &fits
  - where: smem <= smem_limit or smem_limit != 65536
  - ensure: smem <= smem_limit

x-features: &features
  - [varlen, masked, local, sinks]
  - {softcap: extras, bias: extras, alibi: extras, dropout: extras}
  - {block_states: extras or has_mods}

x-family: &family
  targets: [sm*, generic]
  name: &name
    - "{api}_{target}_mma_d{hdim}"
    - {"v{hdim_v}": hdim_v != hdim}
    - "_{dtype}_m{bm}_n{bn}"
    - {_extras: extras}
  serves: call.dtype == dtype and call.hdim <= hdim and call.hdim_v <= hdim_v
  template: portable.cu.j2
  build: {cost: 4 if extras else 3, memory: 300}

# The same kernels around a user's score and mask functions.
x-with-mods: &with-mods
  fragments: true
  name: [*name, "_{fragment_id}"]

apis:
  fwd:
    families:
      portable: &forward
        <<: *family
        supports: *features
        tuning: [bm, bn, warps, resident, holds_q]
        space:
          - let: {has_mods: false}
          - &forward-space
            - *variants
            # `holds_q` keeps q in registers. Past dim 256, bn / 16 warps share each row.
            - rows: [hdim, hdim_v, bm, bn, warps, resident, holds_q]
              cases:
                - when: budget < small_smem_limit
                  values:
                    - [64, 64, 128, 64, 4, 2, false]
                    - [128, 128, 64, 32, 4, 2, false]
                    - [256, 256, 64, 32, 4, 1, false]
                - when: (extras or has_mods) and small
                  values:
                    - [64, 64, 128, 64, 4, 2, false]
                    - [128, 128, 128, 32, 4, 2, false]
                    - [256, 256, 128, 32, 8, 1, false]
                    - [512, 512, 32, 32, 4, 1, false]
                - when: extras or has_mods
                  values:
                    - [64, 64, 128, 64, 4, 2, false]
                    - [128, 128, 128, 32, 4, 2, false]
                    - [256, 256, 128, 32, 8, 1, false]
                    - [512, 512, 64, 32, 8, 1, false]
                - when: small
                  values:
                    - [32, 32, 128, 64, 4, 2, true]
                    - [64, 64, 128, 64, 4, 2, true]
                    - [96, 96, 128, 32, 4, 2, true]
                    - [128, 128, 128, 32, 4, 2, false]
                    - [192, 128, 128, 64, 8, 1, true]
                    - [192, 192, 128, 64, 8, 1, true]
                    - [256, 256, 128, 32, 8, 1, false]
                    - [512, 512, 32, 32, 4, 1, false]
                - when: budget < large_smem_limit
                  values:
                    - [32, 32, 128, 64, 4, 3, true]
                    - [64, 64, 128, 64, 4, 2, true]
                    - [96, 96, 128, 64, 4, 2, false]
                    - [128, 128, 128, 64, 4, 2, false]
                    - [192, 128, 128, 32, 4, 2, false]
                    - [192, 192, 128, 64, 8, 1, true]
                    - [256, 256, 128, 64, 8, 1, false]
                    - [512, 512, 64, 32, 8, 1, false]
                - values:
                    - [32, 32, 128, 64, 4, 3, true]
                    - [64, 64, 128, 64, 4, 2, true]
                    - [96, 96, 128, 64, 4, 2, false]
                    - [128, 128, 128, 64, 4, 2, false]
                    - [192, 128, 128, 32, 4, 2, false]
                    - [192, 192, 128, 64, 8, 1, true]
                    - [256, 256, 128, 64, 8, 1, false]
                    - [512, 512, 64, 64, 8, 1, false]
            - *left-by-wgmma
            - *row-bytes
            - let:
                fixed_bytes: bm * qk_bytes + (bm * (2 * bn + bn // 4) if hdim_v > 256 else 0)
                stage_bytes: bn * (qk_bytes + v_bytes)
            - *stages
            - *fits
      portable_mods:
        <<: [*with-mods, *forward]
        space: [{let: {has_mods: true}}, *forward-space]

  bwd:
    families:
      portable: &backward
        <<: *family
        supports: &backward-features [*features, deterministic, {dbias: extras}]
        tuning: [bm, bn, warps, resident, rounds]
        companions: {ends: {family: cuda_ends, match: [dtype]}}
        space:
          - let: {has_mods: false}
          - &backward-space
            - *variants
            # The warps work through a tile's scores in `rounds`; more need fewer registers.
            - rows: [hdim, hdim_v, bm, bn, warps, resident, rounds]
              cases:
                - when: budget < small_smem_limit
                  values:
                    - [64, 64, 64, 64, 8, 1, 1]
                    - [128, 128, 32, 64, 8, 1, 1]
                    - [256, 256, 16, 32, 8, 1, 1]
                - when: (extras or has_mods) and small
                  values:
                    - [64, 64, 64, 128, 8, 1, 1]
                    - [128, 128, 64, 64, 8, 1, 1]
                    - [256, 256, 32, 32, 4, 1, 1]
                    - [512, 512, 16, 16, 8, 1, 1]
                - when: extras or has_mods
                  values:
                    - [64, 64, 64, 128, 8, 1, 1]
                    - [128, 128, 64, 128, 8, 1, 2]
                    - [256, 256, 64, 64, 8, 1, 1]
                    - [512, 512, 32, 32, 8, 1, 1]
                - when: small
                  values:
                    - [32, 32, 64, 128, 8, 1, 1]
                    - [64, 64, 64, 128, 8, 1, 1]
                    - [96, 96, 64, 64, 8, 1, 1]
                    - [128, 128, 64, 64, 8, 1, 1]
                    - [192, 128, 64, 64, 8, 1, 1]
                    - [192, 192, 32, 64, 8, 1, 1]
                    - [256, 256, 32, 32, 4, 1, 1]
                    - [512, 512, 16, 16, 8, 1, 1]
                - when: budget < large_smem_limit
                  values:
                    - [32, 32, 128, 128, 8, 1, 1]
                    - [64, 64, 128, 128, 8, 1, 1]
                    - [96, 96, 64, 128, 8, 1, 1]
                    - [128, 128, 64, 128, 8, 1, 1]
                    - [192, 128, 64, 64, 8, 1, 1]
                    - [192, 192, 64, 64, 8, 1, 1]
                    - [256, 256, 64, 64, 8, 1, 1]
                    - [512, 512, 32, 32, 8, 1, 1]
                - values:
                    - [32, 32, 128, 128, 8, 1, 1]
                    - [64, 64, 64, 128, 4, 2, 2]
                    - [96, 96, 64, 128, 8, 1, 1]
                    - [128, 128, 128, 128, 8, 1, 2]
                    - [192, 128, 64, 64, 8, 1, 1]
                    - [192, 192, 64, 64, 8, 1, 1]
                    - [256, 256, 64, 64, 8, 1, 1]
                    - [512, 512, 32, 32, 8, 1, 1]
            - *left-by-wgmma
            - *row-bytes
            - let:
                fixed_bytes: bn * (qk_bytes + v_bytes) + 2 * bm * 128 * ceil_div(bn, 64)
                stage_bytes: bm * (qk_bytes + v_bytes + (12 if extras or has_mods else 8))
            - *stages
            - *fits
      portable_mods:
        <<: [*with-mods, *backward]
        supports: [*backward-features, capture_gradients]
        space: [{let: {has_mods: true}}, *backward-space]
