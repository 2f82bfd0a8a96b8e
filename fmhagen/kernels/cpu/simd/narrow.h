// The products for decoding. Too few queries share a key to fill a vector, so lanes run along the
// head dimension instead. Each cache row is used once, so it is read in place: a few tokens at a
// time, from their first head to their last, so that each is read in the order of memory. See
// prelude.h.
//
// An instruction set supplies kVectors * kLanes channels at a time, as words of kPerWord elements:
// load_along makes words of one token's adjacent channels, and load_across of adjacent tokens.

// Prefetches the same channels kNarrowAhead tokens later. Spread through the arithmetic like this,
// the requests keep the memory busy without stalling the core.
template <class Element, int kVectors>
FMHAGEN_INLINE void fetch_ahead(const void* const* token, int64_t offset) {
  FMHAGEN_UNROLL
  for (int j = 0; j < kVectors * kLanes; j += kLineBytes / sizeof(Element)) {
    FMHAGEN_PREFETCH_L2(static_cast<const Element*>(token[kNarrowAhead]) + offset + j);
  }
}

// Calls visit(Constant<rows>) with the most query rows at a time that divide those of a KV head.
template <class Visit>
FMHAGEN_INLINE void with_row_step(const Tokens& tokens, Visit visit) {
  static_assert(kNarrowRows == 4);
  if (tokens.per_head % 4 == 0) return visit(Constant<4>{});
  if (tokens.per_head % 3 == 0) return visit(Constant<3>{});
  if (tokens.per_head % 2 == 0) return visit(Constant<2>{});
  visit(Constant<1>{});
}

template <class Element, int kVectors, int kKeys, int kRows>
FMHAGEN_INLINE void add_dots(const void* const* keys, int64_t offset, Matrix q,
                             Vec (&sums)[kKeys][kRows]) {
  constexpr int kParts = ceil_div(kVectors, kPerWord);
  FMHAGEN_UNROLL
  for (int k = 0; k < kKeys; ++k) {
    Vec parts[kParts];
    fetch_ahead<Element, kVectors>(keys + k, offset);
    load_along<Element, kVectors>(static_cast<const Element*>(keys[k]) + offset, parts);
    FMHAGEN_UNROLL
    for (int j = 0; j < kParts; ++j) {
      FMHAGEN_UNROLL
      for (int i = 0; i < kRows; ++i) {
        sums[k][i] = accumulate(parts[j], load(q.row(i) + j * kLanes), sums[k][i]);
      }
    }
  }
}

// store_sums adds up the lanes of kNarrowRows vectors at once, which here may be of several keys.
template <int kKeys, int kRows>
FMHAGEN_INLINE void store_dots(const Vec (&sums)[kKeys][kRows], float scale, Matrix out) {
  constexpr int kTogether = kNarrowRows / kRows;
  FMHAGEN_UNROLL
  for (int key = 0; key < kKeys; key += kTogether) {
    Vec vectors[kNarrowRows] = {};
    FMHAGEN_UNROLL
    for (int i = 0; i < kTogether * kRows; ++i) {
      if (key + i / kRows < kKeys) vectors[i] = sums[key + i / kRows][i % kRows];
    }
    float dots[kNarrowRows];
    store_sums(dots, vectors, scale);
    FMHAGEN_UNROLL
    for (int k = 0; k < kTogether; ++k) {
      if (key + k < kKeys) memcpy(out.row(key + k), dots + k * kRows, kRows * sizeof(float));
    }
  }
}

// Takes kKeys keys at a time. The scores of padding keys land in the tile's unused rows.
template <class Element, int kRows>
FMHAGEN_INLINE void write_scores(RowList keys, int64_t head, Matrix q, float scale, Matrix out) {
  constexpr int kKeys = kMicroVectors;
  static_assert(kNarrowStep % kKeys == 0);
  const auto q_from = [&](int j) { return Matrix{q.data + j / kPerWord, q.stride}; };
  for (int key = 0; key < keys.count; key += kKeys) {
    Vec sums[kKeys][kRows] = {};
    int j = 0;
    for (; j + 2 * kLanes <= keys.dim; j += 2 * kLanes) {
      add_dots<Element, 2>(keys.address + key, head + j, q_from(j), sums);
    }
    if (2 * kLanes > kLineFloats && j < keys.dim) {
      add_dots<Element, 1>(keys.address + key, head + j, q_from(j), sums);
    }
    store_dots(sums, scale, out.from_row(key));
  }
}

template <class Element, int kRows>
inline void scores_by_rows(Tokens keys, Matrix q, float scale, Tile tile) {
  if (keys.queries < tile.width) memset(tile.data, 0, tile.size() * sizeof(float));
  for (int key = 0; key < keys.count; key += kNarrowStep) {
    const RowList step = {keys.address + key, lesser(keys.count - key, kNarrowStep), keys.dim};
    for (int row = 0; row < keys.queries; row += kRows) {
      write_scores<Element, kRows>(step, keys.head_offset[row], q.from_row(row), scale,
                                   {tile.data + key * tile.width + row, tile.width});
    }
  }
}

template <class Element>
inline void narrow_scores(Tokens keys, Matrix q, float scale, Tile tile) {
  with_row_step(keys, [&](auto rows) {
    scores_by_rows<Element, decltype(rows)::kValue>(keys, q, scale, tile);
  });
}

// Covers the channels kVectors vectors at a time, and the remainder with half as many.
template <class Element, int kRows, int kVectors>
FMHAGEN_INLINE void add_values(RowList values, int64_t head, Matrix weights, Matrix out,
                               int column) {
  for (; column + kVectors * kLanes <= values.dim; column += kVectors * kLanes) {
    Vec sums[kRows][kVectors];
    FMHAGEN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FMHAGEN_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = load(out.row(i) + column + j * kLanes);
    }
    int word = 0;
    do {
      const void* const* tokens = values.address + word * kPerWord;
      Vec parts[kVectors];
      FMHAGEN_UNROLL
      for (int k = 0; k < kPerWord; ++k) fetch_ahead<Element, kVectors>(tokens + k, head + column);
      load_across<Element>(tokens, values.count - word * kPerWord, head + column, parts);
      FMHAGEN_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Vec weight = splat(weights.row(word)[i]);
        FMHAGEN_UNROLL
        for (int j = 0; j < kVectors; ++j) sums[i][j] = accumulate(weight, parts[j], sums[i][j]);
      }
    } while (++word * kPerWord < values.count);
    FMHAGEN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FMHAGEN_UNROLL
      for (int j = 0; j < kVectors; ++j) store(out.row(i) + column + j * kLanes, sums[i][j]);
    }
  }
  if constexpr (kVectors * kLanes > kLineFloats) {
    add_values<Element, kRows, kVectors / 2>(values, head, weights, out, column);
  }
}

template <class Element, int kRows>
inline void values_by_rows(Tokens values, Matrix words, Matrix sums) {
  for (int key = 0; key < values.count; key += kNarrowStep) {
    const int count = lesser(values.count - key, kNarrowStep);
    const RowList step = {values.address + key, count, values.dim};
    for (int row = 0; row < values.queries; row += kRows) {
      add_values<Element, kRows, kMicroVectors>(step, values.head_offset[row],
                                                {words.row(key / kPerWord) + row, words.stride},
                                                sums.from_row(row), 0);
    }
  }
}

// Each block is summed from zero and then added, which keeps rounding small in long caches.
template <class Element>
inline void narrow_values(Tokens values, Tile weights, const float* rescale, Matrix spare,
                          Matrix out) {
  const Matrix words = tile_across(weights, weights.data);
  memset(spare.data, 0, values.queries * spare.stride * sizeof(float));
  with_row_step(values, [&](auto rows) {
    values_by_rows<Element, decltype(rows)::kValue>(values, words, spare);
  });
  for (int row = 0; row < values.queries; ++row) {
    add_interleaved<Element>(spare.row(row), values.dim, splat(rescale[row]), out.row(row));
  }
}
