// Copies rows of bytes that may be short, with no call for each.
#include "fused.h"

namespace jq::JQ_ISA {
namespace {

// A row's last piece overlaps the one before it.
template <int kPiece>
void copy_in_pieces(const RowCopy& shared) {
  if constexpr (kPiece > 1) {
    if (shared.size < kPiece) return copy_in_pieces<kPiece / 2>(shared);
  }
  using Piece = typename ByteVector<kPiece>::Type;
  const RowCopy rows = shared;  // a copy, which stores of bytes cannot alias
  const Piece flip = Piece{} + rows.flip;
  const int64_t last = rows.size - kPiece;
  for (int64_t row = 0; row < rows.rows; ++row) {
    const uint8_t* from = rows.from + row * rows.from_stride;
    uint8_t* to = rows.to + row * rows.to_stride;
    for (int64_t at = 0; at < last; at += kPiece)
      store_as(to + at, load_as<Piece>(from + at) ^ flip);
    store_as(to + last, load_as<Piece>(from + last) ^ flip);
  }
}

// The compiler vectorizes this for a known number of planes.
template <int kPlanes>
void interleave_planes(const uint8_t* __restrict from, int64_t stride, int64_t count,
                       uint8_t* __restrict to) {
  for (int64_t i = 0; i < count; ++i) {
    for (int plane = 0; plane < kPlanes; ++plane)
      to[i * kPlanes + plane] = from[plane * stride + i];
  }
}

}  // namespace

void interleave(const uint8_t* from, int64_t stride, int planes, int64_t count, uint8_t* to) {
  (planes == 2   ? interleave_planes<2>
   : planes == 3 ? interleave_planes<3>
                 : interleave_planes<4>)(from, stride, count, to);
}

void copy_rows(const RowCopy& rows) { copy_in_pieces<(kLanes > 4 ? sizeof(Bytes) : 16)>(rows); }

}  // namespace jq::JQ_ISA
