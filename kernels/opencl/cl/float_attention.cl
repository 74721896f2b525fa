// FloatAttention on any device.

// Four values of a head from 4·quad on, with zeros past its depth, which change no sum.
INLINE float4 head_quad(global const float* head, int quad, int depth) {
  if (depth % 4 == 0) return ((global const float4*)head)[quad];
  int count = depth - 4 * quad;
  head += 4 * quad;
  return (float4)(head[0], count > 1 ? head[1] : 0, count > 2 ? head[2] : 0,
                  count > 3 ? head[3] : 0);
}

#define EACH_QUAD(quad, depth) UNROLL for (int quad = 0; quad < (depth + 3) / 4; quad++)

INLINE float score_of(const float4* query, global const float* key, int depth,
                      global const float* bias, int distance, float masking, Attention p) {
  float sum = 0;
  EACH_QUAD(quad, depth) {
    float4 q = query[quad], k = head_quad(key, quad, depth);
    sum = fma(q.w, k.w, fma(q.z, k.z, fma(q.y, k.y, fma(q.x, k.x, sum))));
  }
  return sum * p.scale + bias_at(bias, distance, p) + masking;
}

// Where `depth` is a constant, `query` and `sums` stay in a GPU's registers.
INLINE void attend(global const float* input, global const int* ends, global const float* bias,
                   global float* output, global const float* mask, global uint* failure, int depth,
                   float4* query, float4* sums, Attention p) {
  Query q;
  if (!find_query(&q, ends, p)) return;
  int row = q.row, head = q.head, width = p.heads.value * depth;
  input += head * depth;
  if (bias) bias += head * (2 * p.bias_middle + 1);
  EACH_QUAD(quad, depth) {
    query[quad] = head_quad(input + row * 3 * width, quad, depth);
    sums[quad] = 0;
  }

  float largest = -INFINITY, total = 0;
  for (int key = q.first; key < q.end; key++) {
    global const float* k = input + (key * 3 + 1) * width;
    largest = fmax(largest, score_of(query, k, depth, bias, key - row, mask ? mask[key] : 0, p));
  }
  for (int key = q.first; key < q.end; key++) {
    global const float* k = input + (key * 3 + 1) * width;
    float exponent = score_of(query, k, depth, bias, key - row, mask ? mask[key] : 0, p) - largest;
    float weight = power_of_two(bound(exponent, -64.0f, INFINITY));
    total += weight;
    EACH_QUAD(quad, depth) {
      sums[quad] = fma((float4)weight, head_quad(k + width, quad, depth), sums[quad]);
    }
  }

  float factor = 1.0f / total;
  EACH_QUAD(quad, depth) {
    float4 average = (sums[quad] + 0.0f) * factor;
    if (!all(isfinite(average))) report(failure, p.number);
    uint at = row * width + head * depth + 4 * quad;
    store_up_to4(output, at, depth - 4 * quad, FLOAT32, as_int4(average));
  }
}

KERNEL(THREADS)
attention_32(global const float* input, global const int* ends, global const float* bias,
             global float* output, global const float* mask, global uint* failure, Attention p) {
  float4 query[8], sums[8];
  attend(input, ends, bias, output, mask, failure, 32, query, sums, p);
}

KERNEL(THREADS)
attention_64(global const float* input, global const int* ends, global const float* bias,
             global float* output, global const float* mask, global uint* failure, Attention p) {
  float4 query[16], sums[16];
  attend(input, ends, bias, output, mask, failure, 64, query, sums, p);
}

KERNEL(THREADS)
attention(global const float* input, global const int* ends, global const float* bias,
          global float* output, global const float* mask, global uint* failure, Attention p) {
  float4 query[LARGEST_HEAD / 4], sums[LARGEST_HEAD / 4];
  attend(input, ends, bias, output, mask, failure, p.depth, query, sums, p);
}
