// Where in the call each value of a fragment of scores lies, and its element of a bias.
#pragma once

#include "common/score_terms.h"
#include "common/window.h"
#include "cuda/common/store_rows.cuh"

namespace fmhagen::cuda {

// The CUDA kernels' Site: what a score policy knows of one score. See common/score_policy.h.
struct ScoreSite {
  int sequence_index;
  int head_index;
  int query_index;
  int key_index;
  int diagonal;
  float bias_value;

  FMHAGEN_DEVICE int batch() const { return sequence_index; }
  FMHAGEN_DEVICE int head() const { return head_index; }
  FMHAGEN_DEVICE int query() const { return query_index; }
  FMHAGEN_DEVICE int key() const { return key_index; }
  FMHAGEN_DEVICE int aligned_query() const { return query_index + diagonal; }
  FMHAGEN_DEVICE float bias() const { return bias_value; }

  static FMHAGEN_DEVICE float load(const float* array, int index) { return array[index]; }
  static FMHAGEN_DEVICE float to_real(int value) { return static_cast<float>(value); }
  static FMHAGEN_DEVICE float abs(float value) { return fabsf(value); }
  static FMHAGEN_DEVICE float tanh(float value, float factor) { return fast_tanh(value, factor); }
};

// Rows are queries and columns keys, or the reverse if `Transposed`. Both may run past the end of
// the sequence, which is not empty. The heads must exist.
template <bool Transposed = false>
struct ScorePlace {
  int sequence;
  Window window;
  int head[kThreadRows];  // the query head of each of the thread's rows
  int row[kThreadRows];
  int first_column;  // of the fragment

  // For rows of one head that start at `first_row`.
  static FMHAGEN_DEVICE ScorePlace of(int sequence, const Window& window, int head, int first_row,
                                      int first_column) {
    const int row = first_row + thread_row();
    return {sequence, window, {head, head}, {row, row + kRowGap}, first_column};
  }

  template <int Columns>
  FMHAGEN_DEVICE ScoreSite site(int i, float bias = 0.0f) const {
    const int r = Fragment<Columns>::row_of(i);
    const int at = first_column + thread_column() + Fragment<Columns>::column_of(i);
    return {sequence,        head[r], Transposed ? at : row[r], Transposed ? row[r] : at,
            window.diagonal, bias};
  }

  // Calls visit(i, pointer) with each value's element of a bias or of its gradient. Values past the
  // end of the sequence get the nearest element inside it.
  template <int Columns, class Element, class Visit>
  FMHAGEN_DEVICE void for_elements(const fmhagen_score_tensor& tensor, Visit visit) const {
    Element* rows[kThreadRows] = {row_start<Element>(tensor, 0), row_start<Element>(tensor, 1)};
    const int first = opaque(first_column) + thread_column();
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::kSize; ++i) {
      const unsigned at = lesser(first + Fragment<Columns>::column_of(i), columns() - 1);
      visit(i, rows[Fragment<Columns>::row_of(i)] + at * column_stride(tensor));
    }
  }

  // Calls visit(i, element) with each value's element of a bias. Where the fragment lies inside a
  // contiguous bias, addresses need no arithmetic and neighbouring elements are loaded together.
  template <int Columns, class Element, class Visit>
  FMHAGEN_DEVICE void read_elements(const fmhagen_score_tensor& tensor, Visit visit) const {
    if constexpr (!Transposed) {
      using Pair = Neighbours<Element>;
      if constexpr (sizeof(Pair) == sizeof(uint32_t)) {
        if (read_vectors<Columns, Element>(tensor, visit)) return;
      }
      const int first = first_column + thread_column();
      const Element* rows[kThreadRows] = {row_start<const Element>(tensor, 0) + first,
                                          row_start<const Element>(tensor, 1) + first};
      if (can_load<Columns>(tensor, rows, sizeof(Pair))) {
#pragma unroll
        for (int i = 0; i < Fragment<Columns>::kSize; i += 2) {
          const Pair pair = *reinterpret_cast<const Pair*>(
              in_global(rows[Fragment<Columns>::row_of(i)]) + Fragment<Columns>::column_of(i));
          visit(i, pair.at[0]);
          visit(i + 1, pair.at[1]);
        }
        return;
      }
    }
    for_elements<Columns, const Element>(
        tensor, [&](int i, const Element* element) { visit(i, *in_global(element)); });
  }

 private:
  // A load costs L1 a cycle for each row that it touches, however little it takes of them. So for a
  // 16-bit bias each lane loads whole vectors, which its quad then shares out. False if it cannot.
  template <int Columns, class Element, class Visit>
  FMHAGEN_DEVICE bool read_vectors(const fmhagen_score_tensor& tensor, Visit visit) const {
    constexpr int kQuadColumns = kQuadLanes * kVectorElements, kLoads = Columns / kQuadColumns;
    if constexpr (Columns % kQuadColumns != 0) {
      return false;
    } else {
      const int first = first_column + lane_index() % kQuadLanes * kVectorElements;
      const Element* rows[kThreadRows] = {row_start<const Element>(tensor, 0) + first,
                                          row_start<const Element>(tensor, 1) + first};
      if (!can_load<Columns>(tensor, rows, kVectorBytes)) return false;
      uint4 vectors[kLoads][kThreadRows];
#pragma unroll
      for (int i = 0; i < kLoads * kThreadRows; ++i) {
        vectors[i / kThreadRows][i % kThreadRows] = *reinterpret_cast<const uint4*>(
            in_global(rows[i % kThreadRows]) + i / kThreadRows * kQuadColumns);
      }
#pragma unroll
      for (int i = 0; i < kLoads * kThreadRows; ++i) {
        const int load = i / kThreadRows, r = i % kThreadRows;
        const uint4 vector = vectors[load][r];
        uint32_t words[kQuadLanes] = {vector.x, vector.y, vector.z, vector.w};
        transpose_quad(words);
#pragma unroll
        for (int word = 0; word < kQuadLanes; ++word) {
          const int at = 2 * ((load * kQuadLanes + word) * kThreadRows + r);
          visit(at, Element{static_cast<uint16_t>(words[word])});
          visit(at + 1, Element{static_cast<uint16_t>(words[word] >> 16)});
        }
      }
      return true;
    }
  }

  // Whether the fragment lies inside contiguous rows, and all lanes may load `bytes` at once.
  template <int Columns, class Element>
  FMHAGEN_DEVICE bool can_load(const fmhagen_score_tensor& tensor,
                               const Element* (&rows)[kThreadRows], unsigned bytes) const {
    const auto addresses =
        reinterpret_cast<uintptr_t>(rows[0]) | reinterpret_cast<uintptr_t>(rows[1]);
    return __all_sync(kWholeWarp, tensor.key_stride == 1 && first_column + Columns <= columns() &&
                                      addresses % bytes == 0);
  }

  FMHAGEN_DEVICE int rows() const { return Transposed ? window.keys : window.queries; }
  FMHAGEN_DEVICE int columns() const { return Transposed ? window.queries : window.keys; }

  static FMHAGEN_DEVICE int64_t column_stride(const fmhagen_score_tensor& tensor) {
    return Transposed ? tensor.query_stride : tensor.key_stride;
  }

  template <class Element>
  FMHAGEN_DEVICE Element* row_start(const fmhagen_score_tensor& tensor, int r) const {
    const int at = lesser(row[r], rows() - 1);
    return static_cast<Element*>(tensor.data) +
           score_offset(tensor, sequence, head[r], Transposed ? 0 : at, Transposed ? at : 0);
  }
};

}  // namespace fmhagen::cuda
