// The boundary between the drivers, which know attention but no instruction set or dtype, and the
// vector code, which works on one tile at a time. A call picks one table of functions and keeps it.
//
// A block is a run of keys or of query rows, and a tile is the scores of one block of each. Scratch
// is heap memory that a call allocates for itself; the CPU kernels use no workspace.
#pragma once

#include "common/basics.h"
#include "common/fp8.h"
#include "common/score_policy.h"
#include "common/status.h"
#include "common/window.h"

namespace fmhagen::cpu {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Floats in a cache line and in the widest vector. Scratch rows are whole lines long.
constexpr int kLineFloats = 16;
constexpr int kLineBytes = kLineFloats * sizeof(float);
// The most keys, and the most query rows, in a block.
constexpr int kBlockKeys = 64;
constexpr int kBlockQueries = 64;
// The most query rows that the narrow products hold in registers.
constexpr int kNarrowRows = 4;
// They take a KV head's rows in equal steps, so 5 and 7 rows get one of padding.
constexpr int narrow_row_multiple(int64_t rows) { return rows > kNarrowRows ? 2 : 1; }
// Tokens that they read together. Few keep the reads sequential, but the value sums are loaded and
// stored once a step.
constexpr int kNarrowStep = 4;
// How many tokens ahead they prefetch.
constexpr int kNarrowAhead = 8;

// 32 bits of a matrix product's operand: one float, or two bf16 that are adjacent in depth.
using Word = float;

// Rows of a caller's tensor. Addresses rather than a stride, so that pages and heads mix freely.
struct RowList {
  const void* const* address;
  int count;
  int dim;
};

// Scores are stored transposed, a key to a row and a query to a column. Each vector lane then
// belongs to one query, and the softmax needs no reduction across lanes.
struct Tile {
  float* data;
  int keys;
  int width;  // a multiple of kLineFloats

  int size() const { return keys * width; }
};

struct Matrix {
  float* data;
  int stride;

  float* row(int64_t index) const { return data + index * stride; }
  Matrix from_row(int64_t index) const { return {row(index), stride}; }
};

// The left operand of a product is read a word at a time, so either orientation will do.
struct Factor {
  const Word* data;
  int row_stride;
  int depth_stride;
};

inline Factor as_is(Matrix m) { return {m.data, m.stride, 1}; }
inline Factor transposed(Matrix m) { return {m.data, 1, m.stride}; }

enum class Update {
  assign,   // c = scale * a b
  add,      // c = c + a b
  rescale,  // c = c * column_scale + a b
};

struct Product {
  Factor a;  // rows x depth
  Matrix b;  // depth x columns
  Matrix c;
  int rows;
  int depth;    // in words
  int columns;  // a multiple of kLineFloats
  Update update;
  float scale = 1;
  const float* column_scale = nullptr;
};

class Prefetcher;

// Copies rows into scratch, and pads each with zeros to a whole line.
using Pack = void (*)(RowList, Matrix);

// Matrix products, and the formats of their operands.
struct Products {
  int per_word;      // elements in a Word
  Pack pack_along;   // for a product whose depth runs along each row
  Pack pack_across;  // for one whose depth runs from row to row
  // The same two formats for a tile of floats; `spare` is used if they need converting.
  Matrix (*tile_along)(Tile, Word* spare);
  Matrix (*tile_across)(Tile, Word* spare);
  void (*multiply)(const Product&, Prefetcher&);
  // Each column of `a` times the same column of `b`, rounded exactly as `multiply` would.
  void (*column_dots)(Matrix a, Matrix b, int depth, int columns, float* out);

  int words(int elements) const { return ceil_div(elements, per_word); }
};

// Tokens of a cache, each with the rows of several heads. `address` points at the first head. It is
// padded with the last token to a multiple of kNarrowStep, and then lists kNarrowAhead more rows to
// prefetch.
struct Tokens : RowList {
  int queries;
  int per_head;                // queries that share a KV head
  const int64_t* head_offset;  // in elements, to each query's KV head
};

// Products of a few queries with cache rows that are read in place and are whole lines long. A
// query has a column of the tile, and a row of each matrix. The tile has room for kBlockKeys.
struct NarrowProducts {
  Pack pack_queries;
  void (*scores)(Tokens keys, Matrix q, float scale, Tile);
  // Multiplies `out` by `rescale` and adds the weighted values. `spare` is as large as `out`. The
  // weights may be overwritten.
  void (*values)(Tokens values, Tile weights, const float* rescale, Matrix spare, Matrix out);
};

struct Transfers {
  int element_bytes;
  Pack load;       // to fp32
  Pack load_fp32;  // from fp32, whatever the call's dtype
  Pack load_bf16;  // likewise
  Pack load_mask;  // from bytes, to 0 or -inf
  void (*store)(const float* row, int dim, float scale, void* out);
  // To the call's dtype, which holds every e4m3 value exactly.
  void (*widen)(const E4m3* row, int dim, float scale, void* out);
  // Rows and columns are multiples of kLineFloats.
  void (*transpose)(Matrix in, int rows, int columns, Matrix out);
  void (*add_scaled)(const float* in, int count, float scale, float* out);
};

// What the scores depend on, for each column of a tile.
struct Columns {
  int batch;
  Window window;
  int head[kBlockQueries];
  int query[kBlockQueries];
  uint32_t dropout_query_bits[kBlockQueries];
  uint32_t dropout_key_salt[kBlockQueries];
  uint32_t dropout_threshold;
  float dropout_gain;
};

// Where a tile lies, for the score policies.
struct TileOrigin {
  int first_key;
  const Columns& columns;
  const float* bias;  // laid out like the tile
};

// Steps on a tile of scores. Row maxima, row sums and the like have an entry for each column.
struct ScoreSteps {
  // `derivatives`, unless null, is laid out like the tile and receives d(new) / d(old).
  void (*apply_policies)(const CallPolicies&, Tile, const TileOrigin&, float* derivatives);
  bool (*any_visible)(Tile bias);
  int (*count_visible)(Tile bias);
  void (*apply_window)(Tile, int first_key, const Columns&);
  void (*dropout_factors)(Tile, int first_key, const Columns&);
  void (*multiply)(Tile, const float* factors);
  // One step of the online softmax: scores become weights, and `rescale` receives the factor by
  // which the output so far must shrink.
  void (*softmax)(Tile, float* row_max, float* row_sum, float* rescale);
  // Scores become P = exp(score - shift) * factor, and `gradient` goes from dP to P (dP - delta).
  void (*softmax_backward)(Tile, float* gradient, const float* shift, const float* factor,
                           const float* delta);
};

struct Primitives {
  Products products;
  NarrowProducts narrow;
  Transfers transfers;
  ScoreSteps scores;
};

// The table for this CPU. Each dtype's companion instance defines one, from cpu/tables.h.
template <class Element>
Status select_primitives(const Primitives*& table);

}  // namespace fmhagen::cpu
