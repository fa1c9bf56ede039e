/* C = A B for row-major float matrices, in cache blocks of register tiles.
 *
 * MC, NC and KC are the cache block. MR rows by NR columns are the register tile.
 * M must be a multiple of MC, N of NC, and K of KC.
 */

static void tile(float *restrict c, const float *restrict a, const float *restrict b,
                 int n, int k, int first) {
    float sums[MR][NR];
    for (int i = 0; i < MR; i++)
        for (int j = 0; j < NR; j++) sums[i][j] = first ? 0.0f : c[i * n + j];
    for (int p = 0; p < KC; p++)
        for (int i = 0; i < MR; i++)
#pragma omp simd
            for (int j = 0; j < NR; j++) sums[i][j] += a[i * k + p] * b[p * n + j];
    for (int i = 0; i < MR; i++)
        for (int j = 0; j < NR; j++) c[i * n + j] = sums[i][j];
}

void matmul(float *c, const float *a, const float *b, int m, int n, int k) {
#pragma omp parallel for collapse(2)
    for (int row = 0; row < m; row += MC)
        for (int column = 0; column < n; column += NC)
            for (int p = 0; p < k; p += KC)
                for (int j = column; j < column + NC; j += NR)
                    for (int i = row; i < row + MC; i += MR)
                        tile(c + i * n + j, a + i * k + p, b + p * n + j, n, k, p == 0);
}
