// The memory limit: loads and stores the bytes of an optimizer step, with next to no arithmetic.
#include <cstdint>
#include <cstring>

namespace {

typedef uint32_t Line __attribute__((vector_size(64)));

// Stream 0 is read, and the others are read and written. The first two have kWider times the bytes.
template <int kWritten, int kWider>
void move(char* const* streams, int64_t bytes) {
  char* stream[kWritten + 1];
  std::memcpy(stream, streams, sizeof stream);
  for (int64_t at = 0; at + 64 * kWider <= bytes; at += 64 * kWider) {
    Line read{}, line;
#pragma GCC unroll 5
    for (int i = 0; i <= kWritten; ++i) {
#pragma GCC unroll 2
      for (int part = 0; part < (i < 2 ? kWider : 1); ++part) {
        char* address = stream[i] + (i < 2 ? at + 64 * part : at / kWider);
        __builtin_prefetch(address + 1024);
        std::memcpy(&line, address, 64);
        line += read;
        std::memcpy(i == 0 ? static_cast<void*>(&read) : address, &line, 64);
      }
    }
  }
}

}  // namespace

// Each piece is a gradient with its `bytes`, then `written` addresses. 2 or 3 are as wide as the
// gradient; 4 are a bfloat16 weight and three arrays of bytes.
extern "C" void move_bytes(char* const* addresses, const int64_t* bytes, int64_t pieces,
                           int written, int threads) {
  const auto run = written == 4 ? move<4, 2> : written == 3 ? move<3, 1> : move<2, 1>;
#pragma omp parallel for schedule(guided) num_threads(threads)
  for (int64_t piece = 0; piece < pieces; ++piece) {
    run(addresses + piece * (written + 1), bytes[piece]);
  }
}
