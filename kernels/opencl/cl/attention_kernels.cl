// IntegerAttention as launches of its own.

// Where a task is a sequence, with a work-group for each head.
INLINE Head own_head(global const int* ends, Attention p) {
  uint turn = get_group_id(0), head = split_off(&turn, p.heads);
  return head_of(last_first(p.span, turn), head, ends);
}

// Short sequences take this one launch.
KERNEL(THREADS)
quantize_and_attend(global const uint4* input, global const int* ends, global const float* bias,
                    global uint4* output, global uint* tiles, global Ranges* ranges,
                    global uint* failure, Attention p) {
  local Vector shares[2 * THREADS];
  if (p.span.end == 0) return;
  attend_alone(own_head(ends, p), input, bias, output, tiles, ranges, failure, shares, p);
}

// Others take the next two. Their queries are cut into pieces, one for a warp. This is the number
// of a sequence's first. It leaves some numbers unused, but needs no sum over the sequences before.
INLINE uint first_piece(uint start, uint sequence) { return start / WARP_QUERIES + sequence; }

// `pieces` gets each one's rows and sequence, as in `Head`.
KERNEL(THREADS)
quantize_tiles(global const Vector* input, global const int* ends, global uint* tiles,
               global Ranges* ranges, global uint* failure, global int4* pieces, Attention p) {
  local Vector shares[2 * THREADS];
  if (p.span.end == 0) return;
  Head h = own_head(ends, p);
  uint end = h.head ? 0 : first_piece(h.rows.y, h.sequence + 1);
#pragma nounroll
  for (uint i = first_piece(h.rows.x, h.sequence) + get_local_id(0); i < end; i += THREADS) {
    pieces[i] = (int4)(h.rows, h.sequence, 0);
  }
  quantize_head(h, input, tiles, ranges, failure, shares, p);
}

// A task is a piece for each warp of a work-group, with all their heads.
KERNEL(THREADS)
attend_to_tiles(global const uint4* input, global const float* bias, global uint4* output,
                global const uint* tiles, global const Ranges* ranges, global uint* failure,
                global const int4* pieces, Attention p) {
  if (p.span.end == 0) return;
  uint task = get_group_id(0), head = split_off(&task, p.heads);
  uint piece = (p.span.first + task) * (THREADS / 32) + (uint)get_local_id(0) / 32;
  if (piece >= first_piece(p.rows, p.sequences)) return;
  int4 found = pieces[piece];
  Head h = {found.xy, found.z, head};
  int first = h.rows.x + (piece - first_piece(h.rows.x, h.sequence)) * WARP_QUERIES;
  if (first < h.rows.y) attend(h, first, input, bias, output, tiles, ranges, failure, p);
}
