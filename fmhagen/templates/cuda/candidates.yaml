# The tiles that `fmhagen tune` tries beside those of the tables, the likeliest first. A tuning axis
# that is not listed keeps its value, and tiles that exceed the GPU's shared memory are dropped.
schema: 1

# In the portable kernels a thread's accumulators must leave room in its 255 registers, or in its
# share of the multiprocessor's 65,536.
x-registers: &registers {let: {registers: "min(255, 2048 // (warps * resident))"}}

x-cache: &cache
  candidates:
    - rows: [row_warps, key_warps, column_warps]
      cases:
        - {when: "current['row_warps'] == 1", values: [[1, 4, 1], [1, 2, 2], [1, 1, 4], [1, 4, 2]]}
        - {values: [[4, 1, 1], [8, 1, 1], [4, 1, 2], [2, 1, 2]]}
    - for: {key_block: [64, 32, 128, 16], stages: [3, 2, 4]}
    - let: {warp_columns: "current['hdim_v'] // column_warps"}
    - where:
        - warp_columns >= 64 and warp_columns <= 256
        - key_block >= 16 * key_warps
        # Eight warps of rows use wgmma.
        - row_warps < 8 or (target == 'sm90' and not force_fallback and key_block >= 64)

# On Hopper a consumer's registers hold its output, a block's scores and their rounded weights.
x-consumer-registers: &consumer-registers {let: {registers: "{2: 200, 3: 120, 4: 80}[groups]"}}

x-prompt: &prompt
  candidates:
    - for: {bn: [128, 64, 32], groups: [2, 3, 4], stages: [3, 2, 4, 6]}
    - *consumer-registers
    - where: [hdim // 2 + 3 * bn // 4 <= registers, bn > 32 or hdim > 128]

# FP8 weights take half the registers, and need square panels of V.
x-fp8-prompt: &fp8-prompt
  candidates:
    - for: {bn: [128, 64], groups: [3, 2, 4], fp8_weights: [true, false], stages: [4, 3, 2, 8]}
    - *consumer-registers
    - where:
        - hdim // 2 + 3 * bn // 4 <= registers + (40 if fp8_weights else 0)
        - not fp8_weights or (bn == 128 and hdim >= 128)

apis:
  fwd:
    families:
      sm90:
        candidates:
          - for: {bn: [128, 64, 96, 80, 160], groups: [2, 3, 4], stages: [2, 3, 4, 8]}
          - *consumer-registers
          - where: hdim_v // 2 + 3 * bn // 4 <= registers
      sm90_fp8: *fp8-prompt
      cuda_fp8: *cache
      short:
        candidates:
          - rows: [warps, resident]
            values: [[4, 6], [4, 5], [4, 4], [4, 3], [4, 8], [2, 8], [2, 6], [2, 4]]
          - for: {stages: [2, 1]}
      portable:
        candidates:
          - rows: [bm, warps]
            values: [[128, 4], [128, 8], [64, 4], [256, 8], [64, 8], [32, 4]]
          - for: {bn: [64, 32, 128], resident: [2, 1, 3], holds_q: [false, true]}
          - *registers
          - let:
              column_warps: 1 if hdim_v <= 256 else bn // 16
              warp_rows: bm * column_warps // warps
              held: warp_rows * ((hdim_v + bn) // column_warps + (hdim // 2 if holds_q else 0)) // 32
          - where:
              - warp_rows >= 16 and column_warps <= 4 and (bm >= 64 or column_warps > 1)
              - held + 40 <= registers and (resident > 1 or warps == 8 or column_warps > 1)

  bwd:
    families:
      sm90:
        candidates:
          - rows: [bm, q_stages, dout_stages]
            values: [[64, 3, 2], [64, 4, 4], [64, 3, 3], [64, 2, 2], [128, 3, 2], [128, 3, 3], [128, 2, 2]]
          - rows: [bn, k_stages, v_stages]
            cases:
              - {when: "current['first'] == 'fused'", values: [[0, 0, 0]]}
              - {values: [[128, 3, 2], [128, 3, 3], [64, 3, 3], [64, 2, 1]]}
          - where:
              - bm * ceil_div(hdim, 64) == 128 if current['first'] == 'fused' else bm == 64 or hdim == 64
              - bn <= 64 or hdim <= 128
      short:
        candidates:
          - for: {resident: [4, 3, 5, 2], rounds: [1, 2], stages: [1, 2]}
      portable:
        candidates:
          - rows: [warps, resident]
            values: [[8, 1], [4, 2], [4, 1]]
          - for: {bn: [128, 64, 32, 16], bm: [64, 128, 32, 16], rounds: [1, 2]}
          - *registers
          - let:
              held: bn * (hdim + hdim_v) // (32 * warps)
              passing: max(2 * bm * bn // rounds, bm * hdim) // (32 * warps)
          - where:
              - held + passing + 40 <= registers and held >= 32
              - bm * bn >= 256 * warps * rounds or (rounds == 1 and hdim >= 256)
              - hdim % 64 == 0 or min(bm, bn) >= 8 * warps

  fwd_splitkv:
    families:
      {sm90: *prompt, sm90_fp8: *fp8-prompt, sm90_fp8_cache: *prompt, cuda: *cache, cuda_fp8: *cache}
  mla_decode: {families: {cuda: *cache, cuda_fp8: *cache}}
