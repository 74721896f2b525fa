// Lays out the operands of a product as operands.cl describes. A work-item writes one chunk.

typedef struct {
  Span span;
  Divisor columns, depth, chunks_per_tap;  // the depth in chunks, with its padding
  uint taps, length;                       // a tap has that many elements
  int type;                                // uint8 becomes int8
  uint column_stride, depth_stride;        // of the source, in elements
  uint line;                               // LINE, or 1 to put chunks outermost
} PackWeights;

// Shifts an element in at the chunk's far end.
INLINE uint4 push(uint4 chunk, int type, uint value) {
  uint4 next = (uint4)(chunk.yzw, value);
  return type == FLOAT32 ? next : chunk >> 8 | next << 24;
}

INLINE int chunk_length(int type) { return type == FLOAT32 ? 4 : 16; }

KERNEL(THREADS) pack_weights(global const void* source, global uint4* packed, PackWeights p) {
  uint matrix = own_task(p.span), column, k;
  if (matrix >= p.span.end) return;
  // Neighbouring work-items read neighbouring memory.
  if (p.depth_stride == 1) {
    k = split_off(&matrix, p.depth);
    column = split_off(&matrix, p.columns);
  } else {
    column = split_off(&matrix, p.columns);
    k = split_off(&matrix, p.depth);
  }
  uint length = chunk_length(p.type), tap = k, first = split_off(&tap, p.chunks_per_tap) * length;
  uint start = (matrix * p.columns.value * p.taps + tap) * p.length + column * p.column_stride;
  uint4 chunk = 0;
  for (uint i = first; i < first + length; i++) {
    int value = 0;
    if (i < p.length && tap < p.taps) {
      value = load(source, start + i * p.depth_stride, p.type) - (p.type == UINT8 ? 128 : 0);
    }
    chunk = push(chunk, p.type, value);
  }
  uint before = (matrix * p.depth.value + (k & -p.line)) * p.columns.value;
  packed[before + column * p.line + ((k ^ column) & (p.line - 1))] = chunk;
}

// Pads each group's channels to whole chunks. Where channels are few, that would be mostly padding,
// so a whole row of the window is folded into each pixel first.
typedef struct {
  Span span;
  Divisor chunks_per_tap, groups, channels;  // channels of one group
  Window fold;                               // of one row
  int type, zero_point;
} PackInput;

KERNEL(THREADS) pack_input(global const void* source, global uint4* packed, PackInput p) {
  uint pixel = own_task(p.span);
  if (pixel >= p.span.end) return;
  uint length = chunk_length(p.type);
  uint x = split_off(&pixel, p.chunks_per_tap) * length;
  uint group = split_off(&pixel, p.groups), channel = split_off(&x, p.channels);
  Corner corner = corner_of(pixel, p.fold);
  uint4 chunk = 0;
  for (uint i = 0; i < length; i++) {
    uint dx = x * p.fold.dilation_x;
    int value = p.zero_point;
    if (x < p.fold.size_x && is_inside(corner, 0, dx, p.fold)) {
      uint start = ((corner.pixel + dx) * p.groups.value + group) * p.channels.value;
      value = load(source, start + channel, p.type == FLOAT32 ? FLOAT32 : UINT8);
    }
    chunk = push(chunk, p.type, value);
    if (++channel == p.channels.value) channel = 0, x++;
  }
  packed[own_task(p.span)] = chunk;
}
