# The wgmma kernels for training on Hopper. Packing, windows and GQA are decided at run time.
# The first row whose head dims hold a call's serves it. A backward pass with bias, ALiBi or dropout
# falls through to the portable kernels if it is deterministic, has softcap too, or has dims past 128.
# `fmhagen tune` times the other tiles of candidates.yaml.
schema: 1

# These skip CUDA headers that a kernel does not use, and that nvcc would parse three times.
x-no-textures: &no-textures [-D__TEXTURE_INDIRECT_FUNCTIONS_H__, -D__SURFACE_INDIRECT_FUNCTIONS_H__]
x-no-cache-hints: &no-cache-hints -D__SM_32_INTRINSICS_H__

x-variants: &variants
  - where: not force_fallback
  - for: {dtype: [fp16, bf16]}

# Shared memory holds rows in panels of 64 two-byte columns.
x-row-bytes: &row-bytes
  let:
    qk_bytes: 128 * ceil_div(hdim, 64)
    v_bytes: 128 * ceil_div(hdim_v, 64)

apis:
  fwd:
    families:
      sm90: &forward
        targets: [sm90]
        space:
          - let: {has_mods: false}
          - &forward-space
            - *variants
            # `additive` has bias, ALiBi and dropout. `all` has softcap and block lists too, and those
            # need tiles of 128 queries, which at dim 64 leave the tensor cores waiting for the softmax.
            - for: {features: [none, softcap, additive, all]}
            - where: features != 'additive' or not has_mods
            # A tile is 64 queries for each of `groups` warpgroups, by `bn` keys. Tall tiles are faster
            # once they fill the GPU, so a row with `most_tiles` serves only calls with no more. Those
            # limits are one and two tiles for each of an H100's multiprocessors.
            - let: {multiprocessors: 132}
            - rows: [hdim, hdim_v, groups, bn, stages, most_tiles]
              cases:
                - when: features == 'none' and not has_mods
                  values:
                    - [64, 64, 2, 128, 4, 132]
                    - [64, 64, 4, 64, 8, 0]
                    - [96, 96, 3, 64, 4, 0]
                    - [128, 128, 2, 128, 2, 264]
                    - [128, 128, 3, 64, 4, 0]
                    - [192, 128, 3, 64, 2, 0]
                    - [256, 256, 2, 64, 2, 0]
                    - [512, 512, 2, 32, 2, 0]
                - when: features == 'additive'
                  values:
                    - [64, 64, 4, 64, 4, 0]
                - values:
                    - [64, 64, 2, 128, 4, 0]
                    - [128, 128, 2, 128, 2, 0]
                    - [256, 256, 2, 64, 2, 0]
            - *row-bytes
            - let:
                bm: 64 * groups
                has_lists: features == 'all' or has_mods
                adds: features in ['additive', 'all']
                slice_v: min(hdim_v, 256)  # the columns of the output that one launch makes
                operand_bytes: >-
                  bm * qk_bytes + stages * bn * (qk_bytes + 128 * ceil_div(slice_v, 64)) + 2048
                staged: operand_bytes + bm * qk_bytes <= smem_limit
                smem: operand_bytes + (bm * qk_bytes if staged else 0)
            - ensure: smem <= smem_limit
        tuning: [groups, bn, stages, most_tiles]
        name: &forward-name
          - "fwd_sm90_d{hdim}"
          - {"v{hdim_v}": hdim_v != hdim}
          - "_{dtype}_m{bm}_n{bn}_s{stages}"
          - {"_{features}": features != 'none'}
        serves:
          - call.dtype == dtype and call.hdim <= hdim and call.hdim_v <= hdim_v
          - most_tiles == 0 or call.batch * call.heads * ceil_div(call.seqlen_q, bm) <= most_tiles
          - features != 'softcap' or call.softcap
          # `all` is the faster while each of its tiles has a multiprocessor to itself.
          - features != 'additive' or call.batch * call.heads * ceil_div(call.seqlen_q, 128) > multiprocessors
        supports:
          - [varlen, masked, local, sinks]
          - {softcap: "features in ['softcap', 'all']", block_states: has_lists}
          - {bias: adds, alibi: adds, dropout: adds}
        template: sm90_fwd.cu.j2
        build: {flags: [*no-textures, *no-cache-hints], cost: 6 if adds else 4, memory: 300}
      sm90_mods:
        <<: *forward
        fragments: true
        space: [{let: {has_mods: true}}, *forward-space, {where: features != 'softcap'}]
        name: [*forward-name, "_{fragment_id}"]

  bwd:
    families:
      sm90: &backward
        targets: [sm90]
        companions: {ends: {family: cuda_ends, match: [dtype]}}
        space:
          - let: {has_mods: false}
          - &backward-space
            - *variants
            # `additive` has bias, ALiBi and dropout, but no softcap.
            - for: {features: [none, softcap, additive]}
            # The first kernel holds keys and takes `bm` queries a step. Unless it is `fused`, a second
            # holds queries and takes `bn` keys a step, and the result is deterministic. Each has
            # buffers for so many blocks of q or k, and of dout or v. A row with a `longest` also beats
            # the fused one under a mask, up to that many queries.
            - rows: [hdim, hdim_v, first, bm, q_stages, dout_stages, bn, k_stages, v_stages, longest]
              cases:
                - when: has_mods
                  values:
                    - [64, 64, keys, 128, 3, 3, 128, 3, 3, 1024]
                    - [64, 64, fused, 128, 3, 2, 0, 0, 0, 0]
                    - [128, 128, keys, 64, 4, 4, 128, 2, 2, 1024]
                    - [128, 128, fused, 64, 3, 2, 0, 0, 0, 0]
                    - [192, 128, wide_keys, 64, 3, 3, 64, 3, 3, 0]
                    - [256, 256, wide_keys, 64, 2, 2, 64, 2, 1, 0]
                - values:
                    - [64, 64, keys, 128, 3, 3, 128, 3, 3, 768]
                    - [64, 64, fused, 128, 3, 2, 0, 0, 0, 0]
                    - [96, 96, keys, 64, 4, 4, 128, 3, 2, 1024]
                    - [96, 96, fused, 64, 3, 2, 0, 0, 0, 0]
                    - [128, 128, keys, 64, 4, 4, 128, 3, 2, 1024]
                    - [128, 128, fused, 64, 3, 2, 0, 0, 0, 0]
                    - [192, 128, wide_keys, 64, 3, 3, 64, 3, 3, 0]
                    - [256, 256, wide_keys, 64, 2, 2, 64, 2, 1, 0]
            - where: [features != 'additive' or first == 'fused', features == 'none' or hdim != 96]
            - *row-bytes
            - let:
                lse_bytes: 8 if features == 'additive' or has_mods else 4
                held_keys: 64 if first == 'wide_keys' else 128
                handover_bytes: 0 if first == 'keys' else 4 * held_keys * bm
                first_bytes: >-
                  held_keys * (qk_bytes + v_bytes) + handover_bytes + (32768 if first == 'fused' else 0)
                  + bm * (q_stages * (qk_bytes + lse_bytes) + dout_stages * (v_bytes + 4))
                second_bytes: >-
                  128 * (qk_bytes + v_bytes)
                  + bn * (k_stages * (qk_bytes + lse_bytes) + v_stages * (v_bytes + 4))
                smem: 1024 * ceil_div(max(first_bytes, second_bytes) + 512, 1024)
            - ensure: smem <= smem_limit
        tuning: [first, bm, q_stages, dout_stages, bn, k_stages, v_stages, longest]
        name: &backward-name
          - "bwd_sm90_d{hdim}"
          - {"v{hdim_v}": hdim_v != hdim}
          - "_{dtype}_m{bm}"
          - {_fused: first == 'fused', "_n{bn}": true}
          - {"_{features}": features != 'none'}
        serves:
          - call.dtype == dtype and call.hdim <= hdim and call.hdim_v <= hdim_v
          - longest == 0 or call.deterministic or (call.masked and call.seqlen_q <= longest)
          - features != 'softcap' or call.softcap
        supports:
          - [varlen, masked, local, sinks]
          - {softcap: features == 'softcap', deterministic: first != 'fused'}
          - {bias: features == 'additive', dbias: features == 'additive'}
          - {alibi: features == 'additive', dropout: features == 'additive'}
          - {block_states: features == 'additive' or has_mods}
        template: sm90_bwd.cu.j2
        build: {flags: *no-textures, cost: 5, memory: 300}
      sm90_mods:
        <<: *backward
        fragments: true
        space: [{let: {has_mods: true}}, *backward-space, {where: features == 'none'}]
        name: [*backward-name, "_{fragment_id}"]
