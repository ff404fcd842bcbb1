// A whole collective in one kernel, for few tokens. Nobody meets, and nothing waits for a flag.
//
// The matrix is cut into pieces of one vector for each lane, and each piece has an owner.
//
//                 first trip              then the owner            second trip
//   one-shot      to every rank           (every rank) adds
//   two-shot      to the owner            adds                      to every rank
//   scatter       to the owner            adds
//   gather        from the owner to all
//
// A warp depends only on the same warp of the other ranks, and sends all it has before it waits.
// The last warp of each block does none of this, but checks that the ranks are in the same round.
#include "inbox.cuh"
#include "row_sums.cuh"
#include "sums.cuh"

enum Mode : int { kOneShot, kTwoShot, kScatter, kGather };
enum Verdict : int { kPending, kInStep, kFailed };

constexpr Mode kMode = Mode(DG_MODE);
constexpr Type kWire = DG_WIRE;
constexpr int kCount = 16 / size_of(kWire);
constexpr int kQuickPolls = 64;

struct Shared {
    u32 round;
    volatile Verdict verdict;
    TeamSums squares;
};

// Announces the round as a large one does, but only results wait for the peers' announcements.
DG_INLINE void keep_in_step(const ExchangeArguments& arguments, Shared& shared, bool poisoned) {
    Control* control = arguments.control;
    const u32 round = shared.round;
    const int peer = lane();
    const bool is_peer = peer < arguments.ranks && peer != arguments.rank;
    bool in_step = !poisoned;
    if (blockIdx.x == 0) {
        if (is_peer) post(arguments.announcements[peer] + round % 2, announcement(arguments.plan, round));
        if (peer == arguments.rank) {
            post(&control->plan, arguments.plan);
            if (atomicExch(&control->busy, 1)) give_up(control, kRoundsOverlap, peer), in_step = false;
        }
    }
    if (is_peer) in_step &= hear(control, peer, arguments.plan, round);
    in_step = __all_sync(kWholeWarp, in_step);
    shared.verdict = in_step ? kInStep : kFailed;
    // Every peer's kernel has started. But where ranks share a GPU, its other blocks may need SMs.
    if (arguments.has_gpu_to_itself) admit_next_kernel();
    if (peer == 0 && atomicInc(&control->blocks_done, gridDim.x - 1) == gridDim.x - 1)
        control->round = round, control->busy = 0;
}

// One lane's vector of a piece.
struct Place {
    int row, vector, owner;
    u32 offset;  // within a sender's part of an inbox
    bool exists;
};

struct Worker {
    const ExchangeArguments& arguments;
    Shared& shared;
    const int team, team_warp;
    u32 half = 0;  // where this round's half of an inbox starts
    u32 largest = 0;

    // A team takes whole batches of pieces. With a norm, a batch is a row.
    DG_INLINE Place place_of(int batch, int index) const {
        const int piece = batch * arguments.batch_pieces + index;
        Place place{piece / arguments.row_pieces, piece % arguments.row_pieces * 32 + lane()};
        place.exists = place.row < arguments.rows && place.vector < arguments.row_vectors;
        int owned = piece;
        if constexpr (kMode == kOneShot) {
            place.owner = arguments.rank;
        } else if constexpr (kMode == kTwoShot) {
            place.owner = piece % arguments.ranks, owned = piece / arguments.ranks;
        } else if (place.exists) {
            while (place.row >= arguments.first_rows[place.owner + 1]) ++place.owner;
            owned -= arguments.first_rows[place.owner] * arguments.row_pieces;
        }
        place.offset = (owned * 32 + lane()) * 16;
        return place;
    }

    template <class Body, class Then>
    DG_INLINE void for_each_place(Body body, Then after_batch) const {
#pragma unroll 1
        for (int batch = team; batch < arguments.batches; batch += arguments.teams) {
#pragma unroll 1
            for (int index = team_warp; index < arguments.batch_pieces;
                 index += arguments.team_warps)
                if (const Place place = place_of(batch, index); place.exists) body(place);
            after_batch(batch);
        }
    }

    DG_INLINE bool owns(const Place& place) const { return place.owner == arguments.rank; }

    // In a gather the source, and in a scatter the result, has only this rank's rows.
    DG_INLINE int own_row(const Place& place, Mode mode) const {
        return place.row - (kMode == mode ? arguments.first_rows[arguments.rank] : 0);
    }

    DG_INLINE const u8* source(const Place& place) const {
        const Matrix& matrix = arguments.source;
        return matrix.data + own_row(place, kGather) * matrix.row_stride + 16 * place.vector;
    }

    DG_INLINE u8* inbox(int sender, u32 offset) const {
        return arguments.inbox + (half + sender * arguments.part_bytes + offset);
    }

    DG_INLINE void send(int receiver, u32 offset, Parcel parcel) const {
        post_parcel(arguments.outboxes[receiver] + (half + offset), parcel);
    }

    // Each rank starts with another peer, so that no link has all of them at once.
    DG_INLINE void send_to_peers(u32 offset, Parcel parcel) const {
#pragma unroll 1
        for (int peer = arguments.rank + 1, left = arguments.ranks - 1; left > 0; ++peer, --left)
            send(peer - (peer >= arguments.ranks ? arguments.ranks : 0), offset, parcel);
    }

    DG_INLINE bool is_in_step() const {
        while (shared.verdict == kPending) {
        }
        return shared.verdict == kInStep;
    }

    // `poll` gives a rank that it still waits for, or -1. A rank that has not even announced the
    // round is the one to blame, so that verdict comes first.
    template <class Poll>
    DG_INLINE bool await(Poll poll) const {
        int missing = 0;
#pragma unroll 1
        for (int i = 0; i < kQuickPolls && missing >= 0; ++i) missing = poll();
        if (!is_in_step()) return false;
        return missing < 0 || wait_until(arguments.control, missing, [&] { return poll() < 0; });
    }

    DG_INLINE Parcel receive(int sender, u32 offset) const {
        Parcel parcel;
        u8* address = inbox(sender, offset);
        if (!await([&] { return (parcel = peek_parcel(address)).has_come() ? -1 : sender; }))
            return {kVacant, kVacant};
        vacate(address);
        return parcel;
    }

    // In rank order, in fp32.
    DG_INLINE void add_parts(const Place& place, float (&totals)[kCount]) const {
        constexpr int kInFlight = DG_IN_FLIGHT;
#pragma unroll
        for (float& total : totals) total = -0.0f;
#pragma unroll 1
        for (int first = 0; first < arguments.ranks; first += kInFlight) {
            Parcel parts[kInFlight];
            const int count = arguments.ranks - first, own = arguments.rank - first;
            const bool complete = await([&] {
                int missing = -1;
#pragma unroll
                for (int i = 0; i < kInFlight; ++i)
                    if (i < count)
                        parts[i] = peek_parcel(i == own ? source(place) : inbox(first + i, place.offset));
#pragma unroll
                for (int i = 0; i < kInFlight; ++i)
                    if (i < count && i != own && !parts[i].has_come()) missing = first + i;
                return missing;
            });
#pragma unroll
            for (int i = 0; i < kInFlight; ++i) {
                if (i >= count) break;
                if (i != own) vacate(inbox(first + i, place.offset));
                const auto terms = parts[i].values<kWire>();
#pragma unroll
                for (int j = 0; j < kCount; ++j) totals[j] += terms.get(j);
            }
            if (!complete)
#pragma unroll
                for (float& total : totals) total = __uint_as_float(0x7fffffff);
        }
    }

    DG_INLINE void prefetch(const Matrix& term, int row, const Place& place) const {
        if (term.data) asm volatile("prefetch.global.L1 [%0];" ::"l"(term.at(row, place.vector * kCount)));
    }

    DG_INLINE void send_own(const Place& place, Parcel parcel) const {
        if constexpr (kMode == kOneShot || kMode == kGather)
            send_to_peers(place.offset, parcel.unlike_marker());
        else
            send(place.owner, place.offset, parcel.unlike_marker());
    }

    DG_INLINE bool sends(const Place& place) const {
        return place.exists && owns(place) == (kMode == kOneShot || kMode == kGather);
    }

    DG_INLINE void broadcast_total(const Place& place) const {
        float totals[kCount];
        add_parts(place, totals);
        const Parcel total = Parcel::of(Vector<kWire, kCount>::rounded(totals)).unlike_marker();
        send_to_peers(arguments.second_trip + place.offset, total);
        send(arguments.rank, arguments.second_trip + place.offset, total);
    }

    DG_INLINE void keep_gathered(const Place& place) const {
        Parcel parcel = owns(place) ? peek_parcel(source(place)) : receive(place.owner, place.offset);
        if (!is_in_step()) parcel = {kVacant, kVacant};
        const Matrix& result = arguments.result;
        reinterpret_cast<Parcel*>(result.data + place.row * result.row_stride)[place.vector] = parcel;
    }

    // Leaves the rounded results in `totals`.
    DG_INLINE void write_result(const Place& place, float (&totals)[kCount]) {
        if constexpr (kMode == kTwoShot) {
            const auto total = receive(place.owner, arguments.second_trip + place.offset).values<kWire>();
#pragma unroll
            for (int i = 0; i < kCount; ++i) totals[i] = total.get(i);
        } else {
            add_parts(place, totals);
        }
        const Matrix& result = arguments.result;
        const int column = place.vector * kCount, valid = result.columns - column;
        write_totals(totals, arguments.epilogue, result, own_row(place, kScatter), column, valid, largest);
        if (!arguments.weight.data) return;
        with_type(result.type, [&](auto tag) {
            const auto rounded = Vector<tag.value, kCount>::rounded(totals);
#pragma unroll
            for (int i = 0; i < kCount; ++i) totals[i] = i < valid ? rounded.get(i) : 0;
        });
    }

    DG_INLINE void write_normed(const Place& place, float (&values)[kCount], float scale) {
        const int column = place.vector * kCount, valid = arguments.result.columns - column;
        float weights[kCount];
        load_row(weights, arguments.weight, 0, column, valid);
#pragma unroll
        for (int i = 0; i < kCount; ++i) values[i] = values[i] * scale * weights[i];
        store_row(values, arguments.normed, place.row, column, valid, largest, false);
    }

    DG_INLINE void write_results() {
        float values[kCount], squares = 0;
        int turn = 0;
        for_each_place(
            [&](const Place& place) {
                if (kMode == kScatter && !owns(place)) return;
                write_result(place, values);
#pragma unroll
                for (const float value : values) squares += value * value;
            },
            [&](int row) {
                if (kMode == kScatter || !arguments.weight.data) return;
                __syncwarp();
                const int warps = arguments.team_warps, blocks = arguments.team_blocks;
                const float total = shared.squares.sum(squares, turn++, blocks, warps / blocks, team_warp);
                const float scale = rsqrtf(total / arguments.result.columns + arguments.eps);
                squares = 0;
#pragma unroll 1
                for (int index = team_warp; index < arguments.row_pieces; index += warps) {
                    const Place place = place_of(row, index);
                    const int column = place.vector * kCount;
                    if (!place.exists) break;
                    if (arguments.row_pieces > warps)  // otherwise they are still in registers
                        load_row(values, arguments.result, row, column, arguments.result.columns - column);
                    write_normed(place, values, scale);
                }
            });
        __syncwarp();
        if (arguments.epilogue.amax) report_amax(arguments.epilogue.amax, largest);
    }
};

extern "C" __global__ void __launch_bounds__(DG_THREADS, 1)
    distgemm_exchange(const __grid_constant__ ExchangeArguments arguments) {
    __shared__ Shared shared;
    const int warp = uniform(threadIdx.x / 32), warps = blockDim.x / 32 - 1;
    const int blocks = arguments.team_blocks;
    Worker worker{arguments, shared, int(blockIdx.x) / blocks, int(blockIdx.x) % blocks * warps + warp};
    const Place first = worker.place_of(worker.team, worker.team_warp);
    const bool starts = warp < warps && worker.team_warp < arguments.batch_pieces && first.exists;
    shared.squares.init(blocks);
    follow_previous_kernel(true);

    // The first vector is fetched while the round's number is.
    Parcel parcel;
    bool poisoned = false;
    if (warp == warps) {
        poisoned = peek(&arguments.control->poisoned);
        shared.round = peek(&arguments.control->round) + 1, shared.verdict = kPending;
    } else if (starts && worker.sends(first)) {
        parcel = peek_parcel(worker.source(first));
    }
    __syncthreads();
    if (warp == warps) return keep_in_step(arguments, shared, poisoned);

    auto nothing = [](int) {};
    bool fetched = starts;
    worker.half = shared.round % 2 * arguments.half_bytes;
    worker.for_each_place(
        [&](const Place& place) {
            if (worker.sends(place))
                worker.send_own(place, fetched ? parcel : peek_parcel(worker.source(place)));
            fetched = false;
        },
        nothing);
    if (starts && kMode != kGather && (kMode != kScatter || worker.owns(first))) {
        worker.prefetch(arguments.epilogue.c, worker.own_row(first, kScatter), first);
        worker.prefetch(arguments.epilogue.bias[0], 0, first);
        worker.prefetch(arguments.weight, 0, first);
    }
    if constexpr (kMode == kTwoShot)
        worker.for_each_place(
            [&](const Place& place) {
                if (worker.owns(place)) worker.broadcast_total(place);
            },
            nothing);
    if constexpr (kMode == kGather)
        worker.for_each_place([&](const Place& place) { worker.keep_gathered(place); }, nothing);
    else
        worker.write_results();
}
