# The mma.sync kernels with small tiles, for sequences as short as Swin's windows. Such calls are bound
# by the latency of memory, which many blocks on a multiprocessor hide better than one large block
# does, on Hopper too. portable.yaml explains the axes.
schema: 1

x-variants: &variants
  - where: smem_limit >= small_smem_limit
  - for: {dtype: gpu_dtypes, extras: [false, true]}

x-features: &features
  - [varlen, masked, local, sinks]
  - {softcap: extras, bias: extras, alibi: extras, dropout: extras, block_states: extras}

x-family: &family
  targets: [sm*, generic]
  name: ["{api}_{target}_short_d{hdim}_{dtype}_m{bm}_n{bn}", {_extras: extras}]
  serves:
    - call.dtype == dtype and call.hdim <= hdim and call.hdim_v <= hdim_v
    - call.seqlen_q <= bm and call.seqlen_k <= bn
  yields_to_added_rows: true
  template: portable.cu.j2
  build: {cost: 3, memory: 300}

apis:
  fwd:
    families:
      short:
        <<: *family
        supports: *features
        tuning: [bm, bn, warps, resident, stages]
        space:
          - *variants
          - rows: [hdim, bm, bn, warps, resident, stages]
            cases:
              - {when: extras, values: [[32, 64, 64, 4, 3, 2], [64, 64, 64, 4, 3, 2]]}
              - {values: [[32, 64, 64, 4, 5, 2], [64, 64, 64, 4, 4, 2]]}
          - let: {hdim_v: hdim, has_mods: false, holds_q: false, smem: 128 * (bm + 2 * stages * bn)}

  bwd:
    families:
      short:
        <<: *family
        supports: [*features, deterministic, {dbias: extras}]
        tuning: [bm, bn, warps, resident, rounds, stages]
        companions: {ends: {family: cuda_ends, match: [dtype]}}
        space:
          - *variants
          - rows: [hdim, bm, bn, warps, resident, rounds, stages]
            cases:
              - {when: extras, values: [[32, 64, 64, 4, 3, 2, 1], [64, 64, 64, 4, 3, 2, 1]]}
              - {values: [[32, 64, 64, 4, 4, 1, 1], [64, 64, 64, 4, 3, 1, 1]]}
          - let:
              hdim_v: hdim
              has_mods: false
              holds_all_keys: true
              smem: 256 * (bn + bm * ceil_div(bn, 64) + stages * bm) + 1024 * stages * ceil_div(bm, 64)
