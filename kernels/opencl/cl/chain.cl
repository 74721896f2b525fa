// Several steps of a transformer on a few rows, in one launch. By itself, each would take the host
// longer to enqueue than the GPU to run.
//
// Each step is a link, and a work-group does one task of one link. It loads what is constant, waits
// until all tasks of the earlier links are done, and then does its own. Work-groups draw their
// tasks in order as they start, so they only ever wait for others that are running.

#define LINKS 24

enum { LINK_ROTATE, LINK_NORMALIZE, LINK_ATTEND, LINK_PRODUCT };

// It has the record of its kind, less the live counts.
typedef struct {
  int kind;
  int slots[8];        // of its buffers. 0 stands for none
  Divisor tasks_each;  // for each share of the rows, or for each sequence
  Rotation rotation;
  Attention attention;
  Product product;
} Link;

typedef struct {
  Span span;
  int rows, product_rows;  // the latter of each task
  uint ends[24];           // of each link's tasks. The last is repeated
} Chain;

// A run's status, as in runtime/launch.py.
enum { FAILURE, DRAWN, DONE };

// Afterwards, the work-group sees all that those tasks wrote.
INLINE void await_tasks(global uint* status, uint count) {
  if (get_local_id(0) == 0) {
    uint done;
    do {
      __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                       : "=r"(done)
                       : "l"(status + DONE)
                       : "memory");
    } while (done < count);
  }
  barrier(CLK_GLOBAL_MEM_FENCE);
}

INLINE void finish_task(global uint* status, uint total) {
  barrier(CLK_GLOBAL_MEM_FENCE);
  if (get_local_id(0) > 0) return;
  uint done;
  __asm__ volatile("atom.release.gpu.global.add.u32 %0, [%1], 1;"
                   : "=r"(done)
                   : "l"(status + DONE)
                   : "memory");
  if (done + 1 == total) status[DRAWN] = status[DONE] = 0;  // for the next chain
}

// Of float32 constants, which may be absent.
INLINE void fetch_row_early(global const uchar* row, Rotation p) {
  uint line = get_local_id(0);
  if (row && line < 4 * p.blocks.value) fetch_early(row + 128 * line);
}

INLINE void product_task(int form, uint slice, int2 rows, global void** at, global uint* status,
                         uint earlier, local PartialSums* partial, Product p) {
  StageBuffers b = {.multipliers = at[2],
                    .column_sums = at[3],
                    .bias = at[4],
                    .output = at[5],
                    .row_scales = at[6],
                    .addend = at[7]};
  assume_form(form, &b, &p.stage);
  Slice s;
  load_slice(&s, slice, at[1], b, p);
  await_tasks(status, earlier);
#pragma nounroll
  for (s.tile.row = rows.x; s.tile.row < rows.y; s.tile.row += 16) {
    if (s.tile.row > rows.x) barrier(CLK_LOCAL_MEM_FENCE);
    make_rows(&s, at[0], b, partial, p);
  }
}

KERNEL(THREADS) chain(global const Link* links, global uint* status, SLOT_ARGUMENTS, Chain p) {
  global void* local slots[1 + SLOTS];  // arguments cannot be indexed
  local uint drawn;
  local NormMemory norm;
  local Vector shares[2 * THREADS];
  local PartialSums partial;
  if (p.span.end == 0) return;
  if (get_local_id(0) == 0) {
    uint own = atomic_inc(status + DRAWN);
    global void* all[] = {0, SLOT_NAMES};
    EACH(i, 1 + SLOTS) slots[i] = all[i];
    drawn = own;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  uint earlier = 0;
  global const Link* link = links;
  EACH(i, LINKS) if (p.ends[i] <= drawn) earlier = p.ends[i], link++;
  uint task = drawn - earlier, part = split_off(&task, link->tasks_each);
  global void* at[8];
  EACH(i, 8) at[i] = slots[link->slots[i]];

  if (link->kind == LINK_PRODUCT) {
    Product product = link->product;
    product.rows = p.rows;
    int first = task * p.product_rows;
    int2 rows = (int2)(first, min(first + p.product_rows, p.rows));
    if (product.stage.form == FORM_FLOAT16) {
      product_task(FORM_FLOAT16, part, rows, at, status, earlier, &partial, product);
    } else {
      product_task(FORM_FLOAT32, part, rows, at, status, earlier, &partial, product);
    }
  } else if (link->kind == LINK_ATTEND) {
    Attention attention = link->attention;
    Head h = head_of(task, part, at[1]);  // no link writes the ends
    await_tasks(status, earlier);
    attend_alone(h, at[0], at[2], at[3], at[4], at[5], status, shares, attention);
  } else {
    Rotation rotation = link->rotation;
    rotation.rows = p.rows;
    bool is_norm = link->kind == LINK_NORMALIZE;
    fetch_row_early(at[2], rotation);
    if (is_norm) fetch_row_early(at[1], rotation), fetch_row_early(at[4], rotation);
    if (is_spare_warp(rotation)) return;
    await_tasks(status, earlier);
    if (is_norm) {
      normalize_task(task, at[0], at[1], at[2], at[3], at[4], at[5], at[6], status, &norm,
                     rotation);
    } else {
      rotate_task(task, at[0], at[1], at[2], at[3], at[4], status, norm.sizes, rotation);
    }
  }
  finish_task(status, p.ends[LINKS - 1]);
}
