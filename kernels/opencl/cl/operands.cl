// Where the operands of a product are: the loaders that all its kernels share.
//
// A product is a list of matrices: a GEMM's batch, or a convolution's groups. Both operands run
// along the depth in 16-byte chunks, and a chunk never straddles two taps.
//
//   weights  [weight matrices][depth / LINE][columns][LINE], packed by pack_weights and padded
//            with zeros; 8-bit ones as int8. Chunk k of a column has place (k ^ column) % LINE in
//            its line, so any run of lines can be copied to local memory just as it is.
//   input    [pixels][groups][chunks of a tap]; a row of the matrix is gathered from the pixels
//            under its window as it is read. A GEMM has one tap, and a pixel is a row.

#define LINE 8

// What one GEMM needs for its first loads comes first, and shares a line of the constant cache.
typedef struct {
  Span span;                 // of the tiles of all matrices
  int rows, columns, depth;  // of each matrix; the depth in chunks
  Divisor tiles_per_band;
  Divisor last_band;  // its height in tiles
  uint whole_bands;
  uint pixel_pitch;  // in chunks
  int gathers;       // otherwise row r is simply pixel r
  int is_list;       // of more than one matrix
  Divisor tiles_per_matrix, weight_matrices;
  uint input_step, row_step, channel_step;  // from one matrix to the next
  Window window;
  Divisor chunks_per_tap, taps_per_row;
  uint padding;     // a word of the input's zero point
  int is_unsigned;  // the input; all but tensor cores make int8 of it
  int team_bits;
  Stage stage;
} Product;

// Tiles run down bands of this many, so that those in flight together share operands in the cache.
#define BAND 16

typedef struct {
  uint matrix;
  int row, column;
  uint weight_row;  // of the matrix's first column
} Tile;

INLINE Tile locate_tile(uint index, int height, int width, Product p) {
  Tile tile = {0};
  if (p.is_list) {
    tile.matrix = index;
    index = split_off(&tile.matrix, p.tiles_per_matrix);
    tile.weight_row = modulo(tile.matrix, p.weight_matrices) * p.columns;
  }
  // Neither division waits for the other.
  uint band = index, place = split_off(&band, p.tiles_per_band);
  uint across = index - p.whole_bands * p.tiles_per_band.value;
  uint down = split_off(&across, p.last_band);
  if (band != p.whole_bands) down = place % BAND, across = place / BAND;
  tile.row = (band * BAND + down) * height, tile.column = across * width;
  return tile;
}

// Rows and columns past the edge repeat the last one; their sums are never stored.
typedef struct {
  Corner corner;
  uint chunk;
} InputRow;

INLINE InputRow input_row(Tile tile, int offset, Product p) {
  uint row = min((uint)tile.row + offset, (uint)p.rows - 1);
  InputRow result = {{0, 0, row}};
  if (p.gathers) result.corner = corner_of(row, p.window);
  result.chunk = tile.matrix * p.input_step + result.corner.pixel * p.pixel_pitch;
  return result;
}

// Where a column's first chunk lies.
INLINE uint weight_start(Tile tile, int offset, Product p) {
  uint column = min((uint)tile.column + offset, (uint)p.columns - 1);
  return tile.weight_row * ((p.depth + LINE - 1) & -LINE) + column * LINE + column % LINE;
}

INLINE uint weight_chunk(uint start, uint k, Product p) {
  return (start ^ k % LINE) + (k & -LINE) * p.columns;
}

// Where one chunk of depth lies, from the start of any input row.
typedef struct {
  uint dy, dx, chunk;
} Tap;

INLINE Tap locate_tap(uint k, Product p) {
  Tap tap = {0, 0, k};
  if (p.gathers) {
    uint y = k;
    uint within = split_off(&y, p.chunks_per_tap);
    tap.dx = split_off(&y, p.taps_per_row) * p.window.dilation_x;
    tap.dy = y * p.window.dilation_y;
    tap.chunk = (tap.dy * p.window.width + tap.dx) * p.pixel_pitch + within;
  }
  return tap;
}

INLINE uint4 read_input(global const uint4* input, InputRow row, Tap tap, int k, Product p) {
  bool exists = (k < p.depth) & is_inside(row.corner, tap.dy, tap.dx, p.window);
  return exists ? input[row.chunk + tap.chunk] : (uint4)p.padding;
}

INLINE uint4 as_signed(uint4 chunk, Product p) {
  return FLOAT_SUMS ? chunk : chunk ^ p.is_unsigned * 0x80808080u;
}

INLINE uint4 read_weights(global const uint4* weights, uint start, int k, Product p) {
  return k < p.depth ? weights[weight_chunk(start, k, p)] : (uint4)0;
}

// Only their places.
INLINE Columns columns_at(Tile tile, int offset, Product p) {
  int column = min((uint)tile.column + offset, (uint)p.columns - 1);
  Columns columns = {tile.matrix * p.channel_step + column, tile.weight_row + column,
                     p.columns - column};
  return columns;
}

INLINE Rows rows_at(Tile tile, int offset, Product p) {
  uint row = (uint)tile.row + offset;
  Rows rows = {tile.matrix * p.row_step + row, tile.matrix * p.rows + row, p.rows - row};
  return rows;
}
