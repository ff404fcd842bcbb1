// The persistent GEMM for GPUs that have mma.sync and cp.async, but no wgmma.
//
// These GPUs give every warp the same registers, so there are no spare warps. In a gather all warps
// push before they multiply, and in a scatter the finishing kernel does all the sums.
#include "ampere_epilogue.cuh"
#include "ampere_mainloop.cuh"
#include "pusher.cuh"

DG_INLINE Tile tile_at(const AmpereArguments& arguments, int index) {
    if constexpr (kRole != kLocal) return {arguments.tables.tiles[index], 0};
    return tile_in_bands<Tile>(
        arguments, arguments.tile_rows, index, [](int row) { return row * kTileM; },
        [](int column) { return column * kOutputColumns; });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    distgemm_gemm(const __grid_constant__ AmpereArguments arguments) {
    extern __shared__ __align__(128) u8 stages[];
    if constexpr (kRole == kGather) run_pusher(arguments.tables);

    PendingWaits pending{};
    Mainloop mainloop{
        arguments, u32(__cvta_generic_to_shared(stages)), {arguments.tables, pending}};
    // The next tile's first blocks arrive during the epilogue, and leave the last stage free for
    // it.
    Staging* staging = reinterpret_cast<Staging*>(stages + (kStages - 1) * kStageBytes);
    TileWriter writer{arguments, staging[threadIdx.x / 32]};
    if (blockIdx.x < arguments.tiles) mainloop.start(tile_at(arguments, blockIdx.x));
#pragma unroll 1
    for (int index = blockIdx.x; index < arguments.tiles; index += gridDim.x) {
        Accumulators accumulators = {};
        mainloop.multiply(accumulators);
        if (index + gridDim.x < arguments.tiles)
            mainloop.start(tile_at(arguments, index + gridDim.x));
        if constexpr (kRole == kScatter)
            writer.send(accumulators, tile_at(arguments, index));
        else
            writer.write(accumulators, tile_at(arguments, index));
    }
    if (kRole != kScatter && arguments.epilogue.amax)
        report_amax(arguments.epilogue.amax, writer.largest);
}
