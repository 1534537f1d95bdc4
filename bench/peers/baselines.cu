// Two GPU baselines. Sizes arrive as macros, so the compiler can unroll and avoid divisions.

// An unordered voxelizer. A cell's first arrival claims a voxel; every point claims a slot.
extern "C" __global__ void claim_slots(const float* __restrict__ points, int size,
                                       int* __restrict__ arrivals, int* __restrict__ voxel_of_cell,
                                       int2* __restrict__ claims, int* __restrict__ coordinates) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= size) return;
  const float x = (points[i * COLUMNS] - LO_X) / SIZE_X;
  const float y = (points[i * COLUMNS + 1] - LO_Y) / SIZE_Y;
  const float z = (points[i * COLUMNS + 2] - LO_Z) / SIZE_Z;
  int2 claim = make_int2(0, SLOTS);
  if (x >= 0 && x < GRID_X && y >= 0 && y < GRID_Y && z >= 0 && z < GRID_Z) {
    claim.x = (int(z) * GRID_Y + int(y)) * GRID_X + int(x);
    claim.y = atomicAdd(arrivals + claim.x, 1);
    if (claim.y == 0) {
      const int voxel = atomicAdd(arrivals + GRID_X * GRID_Y * GRID_Z, 1);
      voxel_of_cell[claim.x] = voxel;
      if (voxel < MAX_VOXELS) {
        coordinates[3 * voxel] = int(z);
        coordinates[3 * voxel + 1] = int(y);
        coordinates[3 * voxel + 2] = int(x);
      }
    }
  }
  claims[i] = claim;
}

// A thread an element, so that reads are coalesced and a point's writes are adjacent.
extern "C" __global__ void fill_slots(const float* __restrict__ points, int size,
                                      const int* __restrict__ arrivals,
                                      const int* __restrict__ voxel_of_cell,
                                      const int2* __restrict__ claims, float* __restrict__ features,
                                      int* __restrict__ num_points) {
  const int element = blockIdx.x * blockDim.x + threadIdx.x;
  if (element >= size * COLUMNS) return;
  const int2 claim = claims[element / COLUMNS];
  if (claim.y >= SLOTS) return;
  const int voxel = voxel_of_cell[claim.x], column = element % COLUMNS;
  if (voxel >= MAX_VOXELS) return;
  features[(voxel * SLOTS + claim.y) * COLUMNS + column] = points[element];
  if (claim.y == 0 && column == 0) num_points[voxel] = min(arrivals[claim.x], SLOTS);
}

// A thread for each interval and channel, as in BEVPoolv2. The output starts as zeros.
extern "C" __global__ void pool_intervals(const float* __restrict__ depth,
                                          const float* __restrict__ context,
                                          const int* __restrict__ depth_index,
                                          const int* __restrict__ pixels,
                                          const int4* __restrict__ intervals, int count,
                                          float* __restrict__ bev) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= count * CHANNELS) return;
  const int4 interval = intervals[thread / CHANNELS];  // start, length, cell, unused
  const int channel = thread % CHANNELS;
  float sum = 0;
#pragma unroll 4
  for (int i = interval.x; i < interval.x + interval.y; ++i) {
    sum += depth[depth_index[i]] * context[pixels[i] * CHANNELS + channel];
  }
  bev[interval.z * CHANNELS + channel] = sum;
}
