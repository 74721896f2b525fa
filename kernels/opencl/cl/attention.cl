// What the kernels of attention share.
//
// In the plain ones, a work-item is one head of one query, and goes through its keys twice: for the
// largest score, and then for the sums. Neighbours are the same head of the next queries, so they
// read the same keys and values together. No score is kept.
//
// A task is QUERIES rows, with all their heads.

#define QUERIES 32
#define LARGEST_HEAD 128

typedef struct {
  Span span;
  Divisor heads;
  int rows, sequences, depth, reach, bias_middle;
  float scale;
  uint number;
} Attention;

INLINE int sequence_of(int row, global const int* ends, int sequences) {
  int low = 0, high = sequences - 1;
  while (low < high) {
    int middle = (low + high) / 2;
    if (ends[middle] > row) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

typedef struct {
  int row, head, sequence;
  int first, end;  // the rows of its keys
} Query;

// Tells whether the work-item has one.
INLINE bool find_query(Query* q, global const int* ends, Attention p) {
  if (p.span.first == p.span.end) return false;
  uint task = get_global_id(0) / QUERIES;
  q->head = split_off(&task, p.heads);
  task += p.span.first;
  q->row = task * QUERIES + get_global_id(0) % QUERIES;
  if (task >= p.span.end || q->row >= p.rows) return false;
  q->sequence = sequence_of(q->row, ends, p.sequences);
  q->first = max(q->sequence ? ends[q->sequence - 1] : 0, q->row - p.reach);
  q->end = min(ends[q->sequence], q->row + p.reach + 1);
  return true;
}

INLINE float bias_at(global const float* bias, int distance, Attention p) {
  return bias ? bias[p.bias_middle + clamp(distance, -p.bias_middle, p.bias_middle)] : 0.0f;
}

#define NO_WEIGHT -17.0f

// What takes a span to that many levels.
INLINE float ratio_to(float top, float span) { return span > 0 ? top / span : 0.0f; }

// 32000·2^x, for x up to 0, as the low 16 bits of the result.
INLINE uint weight_of(float x) {
  x = fmax(x, NO_WEIGHT);
  float shifted = x + ROUNDER, r = x - (shifted - ROUNDER);
  float series = fma(fma(7675.8604f, r, 22494.457f), r, 32000.0f);
  return as_uint(as_float(as_uint(series) + (as_uint(shifted) << 23)) + ROUNDER);
}
