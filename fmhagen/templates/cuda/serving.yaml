# CUDA kernels for a KV cache. Page sizes, windows, softcap and ALiBi are all decided at run time.
#
# In the mma.sync tables, a block's warps divide its rows (queries times the heads of a KV head),
# each block of keys, and the output's columns. The first row whose tile holds a call's rows serves
# it, and else the widest.
schema: 1

x-targets: &targets [sm*, generic]
x-dtypes: &dtypes {for: {dtype: gpu_dtypes}}
x-combine: &combine {combine: {family: fwd_splitkv.cuda_combine, match: [dtype]}}
# With `split_size`, a tall tile hands the sequences that the narrow one would serve alone to it.
x-narrow: &narrow
  match: &same-function {dtype: dtype, is_tall: false}
  at_least: {hdim: hdim}
  when: is_tall
  optional: true
x-narrow-mods: &narrow-mods {<<: *narrow, match: {<<: *same-function, fragment: fragment}}
x-columns: &columns [hdim, row_warps, key_warps, column_warps, key_block, stages]
x-roomy: &roomy not small_tiles and smem_limit >= medium_smem_limit
x-cramped: &cramped smem_limit < small_smem_limit
# Rows that a user adds for every target need not fit in Turing's 64 KB.
x-fits: &fits
  - where: smem <= smem_limit or smem_limit != 65536
  - ensure: smem <= smem_limit

# These skip the headers of CUDA's textures, surfaces and cache hints, which nvcc would parse thrice.
x-lean: &lean
  [-D__TEXTURE_INDIRECT_FUNCTIONS_H__, -D__SURFACE_INDIRECT_FUNCTIONS_H__, -D__SM_32_INTRINSICS_H__]

x-mma: &mma
  targets: *targets
  tuning: [row_warps, key_warps, column_warps, key_block, stages]
  name: &name "{api}_{target}_d{hdim}_{dtype}_m{tile_rows}_n{key_block}_s{stages}"
  serves: &holds >-
    call.dtype == dtype and call.hdim <= hdim and call.hdim_v <= hdim_v
    and (row_warps > 1 or (latent and smem_limit < small_smem_limit) or call.seqlen_q * call.group <= tile_rows)
  template: serving_splitkv.cu.j2
  companions: *combine
  build: {flags: *lean, cost: 3, memory: 300}
x-fp8: &fp8
  <<: *mma
  name: [*name, _e4m3]
  serves: [call.fp8 != 'none', *holds]
x-sizes: &sizes
  let:
    tile_rows: 16 * row_warps
    is_tall: row_warps > 1
    input_bytes: 2 * (tile_rows * hdim + stages * key_block * (hdim + (0 if latent else hdim_v)))
    result_bytes: 4 * key_warps * tile_rows * (hdim_v + 9)
    smem: 1024 * (ceil_div(max(input_bytes, result_bytes), 1024) + 1)
    # Blocks on one multiprocessor, each of which costs 1 KB more. A fourth would lack registers.
    resident: min((smem_limit + 1024) // (smem + 1024), 1 if wgmma else 3)

# On Hopper, prompts run on the forward kernel's pipeline, whose tiles sm90.yaml explains. Shorter
# sequences of the same call go to the tall split-KV tile.
x-hopper: &hopper {where: not force_fallback and not small_tiles}
x-tall: &tall {match: {<<: *same-function, is_tall: true}, at_least: {hdim: hdim}}
x-prompt: &prompt
  targets: [sm90]
  name: &prompt-name "{api}_sm90_prompt_d{hdim}_{dtype}_m{bm}_n{bn}_s{stages}"
  serves: &prompt-serves >-
    call.dtype == dtype and call.hdim <= hdim and call.hdim_v <= hdim_v
    and call.seqlen_q * call.group > short_rows
  template: serving_prompt.cu.j2
  build: {flags: *lean, cost: 4, memory: 300}
x-prompt-sizes: &prompt-sizes
  - let:
      hdim_v: hdim
      short_rows: 128
      bm: 64 * groups
      q_buffers: 2 if block_bytes + 2 * bm * row_bytes + 2048 <= smem_limit else 1
      smem: block_bytes + q_buffers * bm * row_bytes + 2048
  - ensure: smem <= smem_limit
# With an FP8 q, q.k is an FP8 product, and with `fp8_weights` p.v is too. At dim 64 the softmax sets the
# speed, and it is cheaper for fp16 weights. Up to three loading warps then each have a buffer to widen V from.
x-fp8-prompt: &fp8-prompt
  <<: *prompt
  space:
    - *hopper
    - for: {dtype: [bf16]}
    - rows: [hdim, groups, bn, stages, fp8_weights]
      values: [[64, 4, 64, 8, false], [128, 3, 128, 4, true], [256, 2, 128, 3, true]]
    - let:
        features: "'none'"
        has_fp8_keys: true
        is_fp8: true
        row_bytes: max(hdim, 128)
        widening_bytes: 0 if fp8_weights else bn * (stages * hdim + min(stages, 3) * row_bytes)
        block_bytes: stages * bn * (row_bytes + hdim) + widening_bytes
    - *prompt-sizes
  tuning: [groups, bn, stages, fp8_weights]
  name: [*prompt-name, _e4m3]
  serves: [call.fp8 == 'qkv' and call.hdim % 16 == 0 and call.hdim_v % 16 == 0, *prompt-serves]
  companions:
    split_kv: {<<: *tall, family: fwd_splitkv.cuda_fp8}

apis:
  fwd_splitkv:
    families:
      sm90:
        <<: *prompt
        space:
          - *hopper
          - *dtypes
          - for: {features: [none, softcap]}
          - rows: [hdim, groups, bn, stages]
            cases:
              - when: features == 'none'
                values: [[64, 4, 64, 8], [128, 3, 64, 4], [256, 2, 64, 2]]
              - values: [[64, 2, 128, 4], [128, 2, 128, 2], [256, 2, 64, 2]]
          - let: {has_fp8_keys: false, is_fp8: false, row_bytes: 2 * hdim}
          - let: {block_bytes: 2 * stages * bn * row_bytes}
          - *prompt-sizes
        tuning: [groups, bn, stages]
        name: [*prompt-name, {_softcap: features == 'softcap'}]
        serves: [*prompt-serves, features != 'softcap' or call.softcap]
        supports: [varlen, paged, masked, local, sinks, {softcap: features == 'softcap'}]
        companions:
          split_kv: {<<: *tall, family: cuda}
      sm90_fp8:
        <<: *fp8-prompt
        supports: [varlen, paged, masked, local, sinks]
      # A 16-bit q over an FP8 cache. Each loading warp has a buffer for K and V before they are widened.
      sm90_fp8_cache:
        <<: *prompt
        space:
          - *hopper
          - *dtypes
          - rows: [hdim, groups, bn, stages]
            values: [[64, 4, 64, 6], [128, 3, 64, 4], [256, 2, 32, 3]]
          - let:
              features: "'none'"
              has_fp8_keys: true
              is_fp8: false
              row_bytes: 2 * hdim
              block_bytes: 2 * bn * (stages * row_bytes + min(stages, 3) * max(hdim, 128))
          - *prompt-sizes
        tuning: [groups, bn, stages]
        name: [*prompt-name, _e4m3_cache]
        serves: [call.fp8 == 'kv' and call.hdim % 16 == 0 and call.hdim_v % 16 == 0, *prompt-serves]
        supports: [varlen, paged, masked, local, sinks]
        companions:
          split_kv: {<<: *tall, family: cuda_fp8}
      cuda:
        <<: *mma
        companions: {<<: *combine, narrow: {<<: *narrow, family: cuda}}
        supports: &features [varlen, paged, masked, local, softcap, alibi, sinks]
        space: &space
          - let: {reader: "'cache'"}
          - &cache-tiles
            - *dtypes
            - rows: *columns
              cases:
                # Widening FP8 keys needs more blocks on a multiprocessor, and so fewer stages.
                - when: target == 'sm90' and not force_fallback and not small_tiles and reader == 'fp8'
                  values:
                    - [64, 1, 4, 1, 64, 4]
                    - [64, 8, 1, 1, 128, 3]
                    - [128, 1, 4, 1, 64, 2]
                    - [128, 8, 1, 1, 128, 3]
                    - [256, 1, 2, 2, 32, 3]
                    - [256, 8, 1, 1, 64, 2]
                    - [512, 1, 2, 2, 32, 3]
                    - [512, 4, 1, 2, 32, 2]
                - when: target == 'sm90' and not force_fallback and not small_tiles
                  values:
                    - [64, 1, 4, 1, 64, 4]
                    - [64, 8, 1, 1, 128, 3]
                    - [128, 1, 4, 1, 64, 3]
                    - [128, 8, 1, 1, 128, 3]
                    - [256, 1, 2, 2, 32, 3]
                    - [256, 8, 1, 1, 64, 2]
                    - [512, 1, 2, 2, 32, 3]
                    - [512, 4, 1, 2, 32, 2]
                - when: *roomy
                  values:
                    - [64, 1, 4, 1, 64, 4]
                    - [64, 4, 1, 1, 64, 3]
                    - [128, 1, 4, 1, 64, 3]
                    - [128, 4, 1, 1, 64, 2]
                    - [256, 1, 2, 2, 32, 3]
                    - [256, 4, 1, 1, 32, 2]
                    - [512, 1, 2, 2, 32, 2]
                    - [512, 4, 1, 2, 16, 2]
                - when: *cramped
                  values:
                    - [64, 1, 4, 1, 64, 3]
                    - [64, 4, 1, 1, 64, 3]
                    - [128, 1, 2, 2, 32, 3]
                    - [128, 4, 1, 1, 32, 2]
                    - [256, 1, 1, 4, 16, 3]
                    - [256, 2, 1, 2, 16, 2]
                - values:
                    - [64, 1, 4, 1, 64, 4]
                    - [64, 4, 1, 1, 64, 3]
                    - [128, 1, 2, 2, 32, 5]
                    - [128, 4, 1, 1, 64, 2]
                    - [256, 1, 2, 2, 32, 2]
                    - [256, 4, 1, 1, 32, 2]
                    - [512, 1, 1, 4, 16, 2]
                    - [512, 2, 1, 2, 16, 2]
            - let: {hdim_v: hdim, latent: false, wgmma: row_warps >= 8}
            - *sizes
            - *fits
      cuda_mods:
        <<: *mma
        fragments: true
        name: [*name, "_{fragment_id}"]
        companions: {<<: *combine, narrow: {<<: *narrow-mods, family: cuda_mods}}
        supports: *features
        space: *space
      cuda_fp8:
        <<: *fp8
        companions: {<<: *combine, narrow: {<<: *narrow, family: cuda_fp8}}
        supports: *features
        space: &fp8-space [{let: {reader: "'fp8'"}}, *cache-tiles]
      cuda_fp8_mods:
        <<: *fp8
        fragments: true
        name: [*name, "_e4m3_{fragment_id}"]
        companions: {<<: *combine, narrow: {<<: *narrow-mods, family: cuda_fp8_mods}}
        supports: *features
        space: *fp8-space
      cuda_combine:
        targets: *targets
        space: [*dtypes]
        name: "splitkv_combine_{target}_{dtype}"
        template: serving_combine.cu.j2
        build: {cost: 1.5, memory: 250}

  # FP8 tensors run on the kernels for an FP8 cache.
  fwd:
    families:
      sm90_fp8:
        <<: *fp8-prompt
        supports: [varlen, masked, local, sinks]
      cuda_fp8:
        <<: *fp8
        supports: [varlen, masked, local, softcap, alibi, sinks]
        space: [*fp8-space, {where: row_warps > 1}]

  fwd_appendkv:
    families:
      cuda:
        targets: *targets
        space: [*dtypes]
        name: "fwd_appendkv_{target}_{dtype}"
        serves: call.dtype == dtype
        supports: [varlen, paged, rotary, fp8, packed_new]
        template: serving_appendkv.cu.j2
        build: {cost: 2, memory: 250}

  mla_decode:
    families:
      sm90:
        targets: [sm90]
        space:
          - where: not force_fallback
          - *dtypes
          - let: {hdim: 576, hdim_v: 512, smem: smem_limit}
        name: "mla_decode_sm90_wgmma_{dtype}"
        # A TMA box holds at least 8 keys, all of one page.
        serves: >-
          call.dtype == dtype and call.hdim == hdim and call.hdim_v == hdim_v
          and call.group == call.heads and call.page_size % 8 == 0
        supports: [varlen, paged, masked]
        template: serving_mla.cu.j2
        companions: *combine
        build: {cost: 4, memory: 300}
      cuda:
        <<: *mma
        companions: {<<: *combine, narrow: {<<: *narrow, family: cuda}}
        supports: [varlen, paged, masked]
        space: &latent-space
          - *dtypes
          - rows: *columns
            cases:
              - when: *roomy
                values:
                  - [576, 1, 2, 2, 32, 2]
                  - [576, 4, 1, 2, 32, 2]
              - when: *cramped
                values:
                  - [576, 1, 1, 4, 16, 2]
              - values:
                  - [576, 1, 2, 2, 32, 2]
                  - [576, 2, 1, 2, 16, 3]
          - let: {hdim_v: 512, latent: true, wgmma: false}
          - *sizes
          - *fits
      cuda_fp8:
        <<: *fp8
        companions: {<<: *combine, narrow: {<<: *narrow, family: cuda_fp8}}
        supports: [varlen, paged, masked]
        space: [*latent-space, {let: {reader: "'fp8'"}}]

  mla_sparse:
    families:
      sm90:
        targets: [sm90]
        space:
          - where: not force_fallback
          - *dtypes
          - rows: [layout, hdim]
            values: [[plain, 512], [plain, 576], [fp8_584, 512], [fp8_656, 576]]
          - where: layout == 'plain' or dtype == 'bf16'
          - let: {hdim_v: 512, smem: smem_limit}
        name: ["mla_sparse_sm90_wgmma_d{hdim}_{dtype}", {"_{layout}": layout != 'plain'}]
        serves: >-
          call.dtype == dtype and call.hdim == hdim and call.hdim_v == hdim_v
          and call.layout == layout
        supports: [layout, extra, sinks, max_scores]
        template: serving_sparse.cu.j2
        companions: *combine
        build: {cost: 4, memory: 300}
      cuda:
        <<: *mma
        supports: [layout, extra, sinks, max_scores]
        space: [*latent-space, {let: {reader: "'sparse'"}}]
