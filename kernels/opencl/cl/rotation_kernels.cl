// The tasks of rotation_warps.cl as launches of their own.

KERNEL(THREADS)
rotate_in_warps(global const void* input, global const void* gate, global const float* balance,
                global uint* output, global float* scales, global uint* failure, Rotation p) {
  local float sizes[OCTETS];
  if (is_spare_warp(p)) return;
  uint task = last_first(p.span, get_group_id(0));
  rotate_task(task, input, gate, balance, output, scales, failure, sizes, p);
}

KERNEL(THREADS)
normalize_in_warps(global const float* input, global const float* gain, global const float* bias,
                   global float4* normalized, global const float* balance, global uint* output,
                   global float* scales, global uint* failure, Rotation p) {
  local NormMemory memory;
  if (p.span.end == 0) return;
  uint task = last_first(p.span, get_group_id(0));
  normalize_task(task, input, gain, bias, normalized, balance, output, scales, failure, &memory, p);
}
