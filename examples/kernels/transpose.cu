// Transposes a square matrix by way of a tile in shared memory, so that reads and writes coalesce.
// A block has TILE by ROWS threads. PADDING moves the tile's columns into different banks.

__global__ void transpose(float *result, const float *matrix, int side) {
    __shared__ float tile[TILE][TILE + PADDING];
    int x = blockIdx.x * TILE + threadIdx.x, top = blockIdx.y * TILE;
    for (int y = threadIdx.y; y < TILE; y += ROWS)
        if (x < side && top + y < side) tile[y][threadIdx.x] = matrix[(top + y) * side + x];
    __syncthreads();
    x = blockIdx.y * TILE + threadIdx.x, top = blockIdx.x * TILE;
    for (int y = threadIdx.y; y < TILE; y += ROWS)
        if (x < side && top + y < side) result[(top + y) * side + x] = tile[threadIdx.x][y];
}
