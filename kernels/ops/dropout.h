// Dropout whose mask is a hash of seed, token and column: drawn again when needed, never stored.
// reference.py has the same hash.
#pragma once

#include "../threads.h"

namespace nt {

// Chris Wellons's lowbias32 mixer, on one value or a vector of them.
template <class U>
NT_INLINE U scramble(U x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

struct DropoutMask {
  uint32_t seed, threshold;  // draws below the threshold are dropped
  const i64* token_keys;     // one for each row

  DropoutMask(double rate, i64 seed, const i64* token_keys)
      : seed(seed), threshold(rate * 0x1p32), token_keys(token_keys) {}

  uint32_t row_key(i64 row) const { return threshold ? scramble(scramble(uint32_t(token_keys[row])) ^ seed) : 0; }

  // The lanes that survive, from this column on.
  NT_INLINE Ints keeps(uint32_t row_key, i64 column) const {
    return scramble((Bits)lane_index() + uint32_t(row_key + column)) >= threshold;
  }

  NT_INLINE Vec apply(Vec x, uint32_t row_key, i64 column) const { return select(keeps(row_key, column), x, Vec{}); }
};

template <class T>
void dropout(const T* x, T* out, i64 rows, i64 width, DropoutMask mask, float scale) {
  parallel_rows(rows, width, [=](i64 row) {
    uint32_t key = mask.row_key(row);
    each_vector(width, [=](i64 i, i64 n) NT_LAMBDA {
      store(out + row * width + i, mask.apply(load(x + row * width + i, n) * scale, key, i), n);
    });
  });
}

}  // namespace nt
